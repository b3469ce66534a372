import unicodedata

import pytest

from jaxrnn.language import Vocabulary


@pytest.mark.parametrize("text", ["naïve\n\tcafé ", "春眠不觉晓。", "שלום 🙂 <unk>", ""])
def test_characters_of_any_script_survive_a_file(text, tmp_path):
    Vocabulary.build(text).save(tmp_path / "v.json")
    loaded = Vocabulary.load(tmp_path / "v.json")
    assert loaded == Vocabulary.build(text)
    assert loaded.decode(loaded.encode(text)) == text


def test_words_keep_line_ends_and_rare_ones_are_unknown():
    vocabulary = Vocabulary.build(["a b <unk>\r\nb a c", "b\n"], unit="word", min_count=2)
    assert vocabulary.tokens == ("b", "\n", "a")
    assert vocabulary.decode(vocabulary.encode("a  c \n<unk> b")) == "a <unk>\n<unk> b"
    assert len(Vocabulary.build("abcabca", max_size=4)) == 4


def test_text_cannot_pose_as_start_or_stop():
    vocabulary = Vocabulary.build([["<s>", "New York", "</s>"]], unit="word")
    ids = vocabulary.encode(["<s>", "New York", "</s>"], stop=True)
    assert ids.tolist() == [4, 5, 3, vocabulary.stop]
    assert vocabulary.decode([vocabulary.start, *ids, 5]) == "<s> New York </s>"


def test_both_spellings_of_an_accent_are_one_token():
    assert Vocabulary.build("é").encode(unicodedata.normalize("NFD", "é")).tolist() == [3]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_an_editor_loads(encoding, tmp_path):
    path, vocabulary = tmp_path / "v.json", Vocabulary.build("é春")
    vocabulary.save(path)
    path.write_text(path.read_text("utf-8") + "\r\n", encoding)
    assert Vocabulary.load(path) == vocabulary


@pytest.mark.parametrize(
    "content", ["", "[1]", '{"a": 0}', '{"format": "jaxrnn vocabulary 1", "unit": "word", "tokens": ["a", "a"]}']
)
def test_a_foreign_file_is_refused_by_name(content, tmp_path):
    (tmp_path / "v.json").write_text(content)
    with pytest.raises(ValueError, match=r"v\.json is not a file"):
        Vocabulary.load(tmp_path / "v.json")


@pytest.mark.parametrize("ids", [[-1], [4], [[3]], [3.0]])
def test_bad_ids_are_never_wrapped(ids):
    with pytest.raises(ValueError, match="ids"):
        Vocabulary.build("a").decode(ids)
