"""Temporary replacement of a library's attribute."""

import pytest

from rlcore.patching import replaced_attribute


class Library:
    @staticmethod
    def answer():
        return "original"


def test_a_static_method_is_restored_after_an_error():
    with pytest.raises(ZeroDivisionError), replaced_attribute(Library, "answer", lambda: "replacement"):
        assert Library.answer() == "replacement"
        raise ZeroDivisionError
    assert Library().answer() == "original"


def test_a_name_that_the_library_lacks_is_an_error():
    with pytest.raises(KeyError, match="renamed"), replaced_attribute(Library, "renamed", None):
        pass
    assert not hasattr(Library, "renamed")
