"""Reads the console's pages without a browser."""

import html
import re
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

from tests.support import wait_until


class Page:
    def __init__(self, status, markup):
        self.status, self.markup = status, markup
        self.text = " ".join(html.unescape(re.sub("<[^>]*>", " ", markup.partition("<main>")[2])).split())

    def list_links(self, name_pattern):
        """Return the text and the URL of each link whose text matches."""
        links = re.findall(r'<a href="([^"]*)"[^>]*>([^<]*)</a>', self.markup)
        return [(html.unescape(name), html.unescape(url)) for url, name in links if re.match(name_pattern, name)]

    def list_link_names(self, name_pattern):
        return [name for name, _ in self.list_links(name_pattern)]


class ConsoleClient:
    def __init__(self, address):
        self.address = address

    def get_page(self, path, **fields):
        connection = HTTPConnection(urlsplit(self.address).netloc, timeout=60)
        connection.request("GET", f"{path}?{urlencode(fields, doseq=True)}" if fields else path)
        with connection.getresponse() as response:
            return Page(response.status, response.read().decode())

    def follow_link(self, page, name_pattern):
        return self.get_page(page.list_links(name_pattern)[0][1])

    def wait_for_text(self, text, path, timeout=60, **fields):
        """Return the page once it contains `text`."""
        return wait_until(lambda: text in (page := self.get_page(path, **fields)).text and page, timeout, repr(text))
