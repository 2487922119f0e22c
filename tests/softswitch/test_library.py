"""The programs that ship with the package are built with it."""

from p4src import pipeline
from softswitch import library
from softswitch.translate import translate


def test_the_default_pipeline_needs_no_compiler():
    source = translate(pipeline.builtin().config.read_bytes()).source
    built = library.built_path(library.program_name(source))
    assert built.exists(), "the build is stale; run `python setup.py build_ext --inplace`"
