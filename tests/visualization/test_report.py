"""The HTML report of each method."""

import shutil
from html.parser import HTMLParser

import pytest

from tests.support.commands import SMALL_GHNAF_OPTIONS, export_run, train_method


class TagCollector(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tag_names = []
        self.urls = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tag_names.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]


def export_report(config_path, output_directory):
    return (export_run("report", config_path, output_directory) / "report.html").read_text()


@pytest.mark.parametrize("run_fixture", ["run", "gaussian_run", "hidden_run", "terrain_run"])
def test_a_report_is_complete_and_self_contained(request, run_fixture, tmp_path):
    html = export_report(request.getfixturevalue(run_fixture), tmp_path)
    urls = TagCollector(html).urls
    assert len(urls) >= 5
    assert all(url.startswith("data:image/png") for url in urls)
    for text in ("What was read", "classical", "Residuals", "Convergence", "Versions", "pipeline.model."):
        assert text in html


def test_a_report_escapes_file_names(scan_dir, tmp_path):
    data_directory = shutil.copytree(scan_dir, tmp_path / "<script>{{7*7}}$x^$")
    options = *SMALL_GHNAF_OPTIONS, "--max-num-iterations", "1"
    html = export_report(train_method("ghnaf", data_directory, tmp_path / "runs", *options), tmp_path)
    assert "script" not in TagCollector(html).tag_names
    assert "&lt;script&gt;{{7*7}}$x^$" in html
