"""The examples in docstrings, in the README and in the manual all run.

The Python blocks of a page run in order, in one namespace and an empty folder. A block that starts with `>>>` is
a doctest, and one that directly follows the comment `<!-- not run -->` is left out.
"""

import doctest
import importlib
import pkgutil
import re
import sys
import textwrap
import traceback
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrnn

pytestmark = pytest.mark.standard_promotion  # examples run as a reader would run them

ROOT = Path(__file__).parent.parent
OPTIONAL = {"torch", "onnx", "onnxruntime", "keras", "matplotlib", "equinox"}
BLOCK = re.compile(r"(<!-- not run -->\s*)?^ *```(?:python|py|pycon)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def blocks(page):
    """Each block's code, after enough blank lines for a traceback to give its place on the page."""
    text = page.read_text(encoding="utf-8")
    found = [match for match in BLOCK.finditer(text) if not match[1]]
    return ["\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2]) for match in found]


def has_examples(name):
    return ">>>" in Path(importlib.util.find_spec(name).origin).read_text(encoding="utf-8")


MODULES = ["jaxrnn", *(module.name for module in pkgutil.walk_packages(jaxrnn.__path__, "jaxrnn."))]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if blocks(page)]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")


def skip_if_optional(error):
    if any(Path(frame.filename).match("flax/nnx/*") for frame in traceback.extract_tb(error.__traceback__)):
        pytest.importorskip("flax.nnx", exc_type=ImportError)  # it does not import under some releases of JAX
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in OPTIONAL:
            pytest.skip(f"needs {error.name}")
        error = error.__cause__


def run_doctest(test):
    try:
        doctest.DebugRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test, clear_globs=False)
    except doctest.DocTestFailure as failure:
        example = failure.example
        pytest.fail(f"{test.name}: {example.source}expected:\n{example.want}got:\n{failure.got}", pytrace=False)
    except doctest.UnexpectedException as failure:
        skip_if_optional(failure.exc_info[1])
        failure.exc_info[1].add_note(f"in {test.name}: {failure.example.source}")
        raise failure.exc_info[1] from None


@pytest.mark.parametrize("name", list(filter(has_examples, MODULES)))
def test_docstrings(name):
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        skip_if_optional(error)
        raise
    names = {"jax": jax, "jnp": jnp, "np": np, "jaxrnn": jaxrnn, "__name__": name}
    tests = [test for test in doctest.DocTestFinder().find(module, globs=names) if test.examples]
    assert tests, "the module has examples that doctest cannot find"
    for test in tests:
        run_doctest(test)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax")  # it imports names that JAX has deprecated
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_page(page, monkeypatch):
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # a dataclass looks its module up
    for block in blocks(page):
        if block.lstrip().startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(block, {}, page.name, str(page), 0)
            test.globs = vars(module)
            run_doctest(test)
            continue
        try:
            exec(compile(block, str(page), "exec"), vars(module))
        except ImportError as error:
            skip_if_optional(error)
            raise


def test_the_readme_has_an_example_that_runs():
    assert ROOT / "README.md" in PAGES
