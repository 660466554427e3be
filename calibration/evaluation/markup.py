"""HTML and SVG as an element tree, so that user-provided strings are always escaped."""

from xml.etree.ElementTree import Element


def create_element(tag: str, /, *children: Element | str, **attributes: object) -> Element:
    element = Element(tag, {key.strip("_").replace("_", "-"): str(value) for key, value in attributes.items()})
    element.text = "".join(child for child in children if isinstance(child, str))
    element.extend(child for child in children if not isinstance(child, str))
    return element
