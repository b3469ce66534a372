"""Each example runs briefly on a user's file, and its reader takes files as people save them."""

import gzip
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

for package in "pandas", "matplotlib", "conllu":
    pytest.importorskip(package)
sys.path.append(str(Path(__file__).parents[1] / "examples"))
classifier, common, forecaster, tagger = map(importlib.import_module, ("classifier", "common", "forecaster", "tagger"))

pytestmark = pytest.mark.standard_promotion

NOT_MATHS = r"$\nope{$"  # Matplotlib fails on this if it takes it for a formula
SERIES = "Date,Temp,Wind\n2021-02-11,1.5,NW\n2021-02-12,NA,SE\n2021-02-13,-3.25,NW\n"
ROWS = [
    "1-2\tIt's\t_\t_",
    "1\tIt\tit\tPRON",
    "2\t's\tbe\tAUX",
    "2.1\tso\tso\tADV",
    f"3\t{NOT_MATHS}\t_\tSYM",
    "4\t#\t#\tSYM",
]
TREEBANK = "# text = a sample\n" + "".join(row + "\t_" * 6 + "\n" for row in ROWS) + "\n"
PAIRS = f"Source;Target\n{NOT_MATHS} a;{NOT_MATHS}\n{NOT_MATHS} b;b\n" + f"{NOT_MATHS} a;{NOT_MATHS}\n" * 8
RUNS = {
    "tagger": (TREEBANK * 3, "--epochs 1 --hidden-size 4", "validation_accuracy"),
    "forecaster": (
        f"{NOT_MATHS}\n" + "1\nNA\n3\n4\n" * 10,
        "--epochs 1 --hidden-size 4 --past 4 --future 2 --segment 2 --loss l2",
        "test, last value: MSE",
    ),
    "classifier": (PAIRS, "--epochs 1 --hidden-size 4 --text source --label target", "validation accuracy"),
    "encoder_decoder": (PAIRS, "--epochs 1 --hidden-size 4 --unit word", "exactly right"),
    "language_model": (
        "the cat sat \n" * 20,
        "--updates 4 --hidden 4 --batch 2 --steps 4 --sample 5 --unit word --prompt the",
        "nats a word",
    ),
    "window_model": ("春眠不觉晓。" * 9, "--updates 1 --hidden-size 4 --windows 2", "LSTM"),
}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="file.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@pytest.mark.filterwarnings("ignore:Glyph")
@pytest.mark.parametrize("name", RUNS)
def test_an_example_trains_on_a_file_and_draws(name, saved, tmp_path, capsys):
    text, options, expected = RUNS[name]
    importlib.import_module(name).main([str(saved(text)), *options.split(), "--plot", str(tmp_path / "plot.png")])
    output = capsys.readouterr().out
    assert expected in output and "nan" not in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_data_parallel_example_runs(capsys):
    importlib.import_module("data_parallel").main(["--epochs", "1"])
    assert "on 4 devices" in capsys.readouterr().out


def test_the_examples_have_data_of_their_own():
    assert len(classifier.made_up(1600)) == len(importlib.import_module("encoder_decoder").made_up(1600)) == 1600
    assert {len(word) for sentence in tagger.made_up(9) for word in sentence} == {2}
    assert forecaster.made_up().isna().any().all()


@pytest.mark.parametrize(
    "text",
    [
        SERIES,
        "\ufeff" + SERIES.replace("\n", "\r\n").rstrip(),
        SERIES.replace(",", ";"),
        SERIES.replace(",", "\t").upper(),
        SERIES.replace(",", " , ").replace("NA", ""),
        "Weather, by day\n\n" + SERIES.replace("\n", "\n,,\n\n"),
        "Weather,,\n" + SERIES.replace("-3", "\N{MINUS SIGN}3"),
        '"Date","Temp"\n"11/02/2021","1.5"\n"12/02/2021","n/a"\n"13/02/2021","-3.25"',
        "Date,Temp\n13 Feb 2021,-3.25\n12 Feb 2021,\n11 Feb 2021,1.5\n",
        "No,year,month,day,Temp\n1,2021,2,28,1.5\n2,2021,3,1,NA\n3,2021,3,2,-3.25\n",
        "Date,Temp\n20210228,1.5\n20210301,NA\n20210302,-3.25\n",
    ],
)
def test_a_series_reads_the_same_however_it_was_saved(text, saved):
    for names in None, ["temp"]:
        np.testing.assert_array_equal(forecaster.read(saved(text), names), [[1.5], [np.nan], [-3.25]])


def test_a_decimal_comma_is_asked_about_and_never_guessed(saved):
    path = saved(SERIES.replace(",", ";").replace(".", ","))
    with pytest.raises(ValueError, match=r"Line 2: '1,5'.*--decimal"):
        forecaster.read(path)
    assert forecaster.read(path, decimal=",").iloc[-1, 0] == -3.25


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a header"),
        (SERIES.split("\n", 1)[1], "needs a header of names"),
        (SERIES + "2021-02-14,1\n", "line 5: 2 cells"),
        (SERIES + "2021-02-14,warm,NW\n", "Line 5: 'warm'"),
        (SERIES + "2021-02-12,1,NW\n", "Line 5: the date"),
        (SERIES + "Total,-1.75,\n", "Line 5: the date"),
    ],
)
def test_a_faulty_series_is_refused_with_its_line(text, message, saved):
    with pytest.raises(ValueError, match=message):
        forecaster.read(saved(text))


def test_another_encoding_is_named(saved):
    path = saved(SERIES.encode("utf-16"))
    with pytest.raises(SystemExit, match="--encoding"):
        common.run(lambda: forecaster.read(path))
    assert len(forecaster.read(path, encoding="utf-16")) == 3


def test_texts_stay_texts(saved):
    path = saved('Text,Label\n"a, b;\nc",Yes\nNA,YES\n007,no\n')
    assert classifier.read(path, "text", "label", "utf-8") == [("a, b;\nc", "yes"), ("NA", "yes"), ("007", "no")]
    with pytest.raises(ValueError, match="no column 'stars'"):
        classifier.read(path, "text", "stars", "utf-8")


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TREEBANK, "a.conllu"),
        ("\ufeff\n\n" + TREEBANK.replace("\n", "\r\n").rstrip(), "a.conllu"),
        (gzip.compress(TREEBANK.encode(), mtime=0), "A.CONLLU.GZ"),
    ],
    ids=["plain", "windows", "gzipped"],
)
def test_a_treebank_gives_only_its_words(text, name, saved):
    assert tagger.read(saved(text, name)) == [[("It", "PRON"), ("'s", "AUX"), (NOT_MATHS, "SYM"), ("#", "SYM")]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Just prose.", "not CoNLL-U"),
        ("1\tIt\tit\t_\n", "no tag"),
        (TREEBANK[:-1] * 2, "blank lines"),
        ("", "no sentences"),
    ],
)
def test_a_faulty_treebank_is_refused(text, message, saved):
    with pytest.raises(ValueError, match=message):
        tagger.read(saved(text))
