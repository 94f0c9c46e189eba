import operators_page

from tensorkiln.frontend.onnx.operators import all_converters


def test_the_page_is_current():
    assert operators_page.PAGE.read_text() == operators_page.page(), "run tools/operators_page.py"


def test_its_notes_are_about_real_operators():
    assert operators_page.NOTES.keys() <= all_converters().keys()


def test_one_family_has_all_the_versions_of_an_operator():
    for name, versions in all_converters().items():
        assert len({each.function.__module__ for each in versions}) == 1, name
