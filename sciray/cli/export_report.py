"""`export report`."""

from dataclasses import dataclass

from sciray.cli.export import ExportCommand
from sciray.gc_control import pause_gc


@dataclass(kw_only=True)
class ExportReport(ExportCommand):
    """Export report.html: the inputs, the result, its residuals and the settings. It needs the training data."""

    def execute_command(self) -> None:
        (path,) = self.check_output_paths("report.html")

        with pause_gc():
            from sciray.host.report import create_report

        html = create_report(self.load_config)
        self.read_result()  # For the provenance.
        with self.stage_results() as directory:
            (directory / path.name).write_text(html, "utf8", errors="replace")
        print(path)
