"""Reads an HTML page as a browser would split it."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)
        self.text = "\n".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, "text": "", **dict(attributes)})

    def handle_data(self, data):
        if (text := data.strip()) and self.elements and self.elements[-1]["tag"] != "style":
            self.texts.append(text)
            is_tip = self.elements[-1]["tag"] == "title"
            self.elements[-1 - is_tip]["text"] += text

    def find(self, tag, style=None):
        """The elements, each as its attributes and `text`, which for a shape is what pointing at it says."""
        found = [element for element in self.elements if element["tag"] == tag]
        return [element for element in found if style is None or style in element.get("class", "").split()]

    def tips(self, style, tag="path"):
        return [element["text"] for element in self.find(tag, style)]
