import operators_page

from tensorkiln.frontend.onnx.operators.registry import CONVERTERS


def test_the_page_is_current():
    assert operators_page.PAGE.read_text() == operators_page.page(), "run tools/operators_page.py"


def test_its_notes_are_about_real_operators():
    assert operators_page.NOTES.keys() <= CONVERTERS.keys()
