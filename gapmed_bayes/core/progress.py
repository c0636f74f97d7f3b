"""A progress bar for a terminal or a notebook."""

import html
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import rich.progress
from rich.console import Console

from gapmed_bayes.core.errors import escape_controls
from gapmed_bayes.core.parallel import Progress, ignore_progress

# Work that finishes within this delay shows no progress bar.
_DISPLAY_DELAY_SECONDS = 1.0


@contextmanager
def show_progress(enabled: bool) -> Iterator[Progress]:
    """Yield a progress callback that, if `enabled`, updates a bar shown after `_DISPLAY_DELAY_SECONDS`."""
    if not enabled:
        yield ignore_progress
        return
    console = Console(stderr=True)
    bar = _NotebookBar() if console.is_jupyter else _TerminalBar(console)
    timer = threading.Timer(_DISPLAY_DELAY_SECONDS, bar.show)
    timer.start()
    try:
        yield lambda stage, fraction_done: bar.update(stage, min(fraction_done, 0.999))
        bar.update(None, 1.0)
    finally:
        timer.cancel()
        timer.join()
        bar.close()


class _TerminalBar:
    """A terminal progress bar, drawn by rich."""

    def __init__(self, console: Console) -> None:
        stage = rich.progress.TextColumn("{task.description}", markup=False)
        columns = (
            stage,
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
        )
        self._bar = rich.progress.Progress(*columns, console=console)
        self._task = self._bar.add_task("Starting", total=1.0)

    def show(self) -> None:
        self._bar.start()

    def update(self, stage: str | None, fraction_done: float) -> None:
        self._bar.update(self._task, description=stage and escape_controls(stage), completed=fraction_done)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


class _NotebookBar:
    """An HTML progress bar for notebooks, where rich's bar would require ipywidgets."""

    def __init__(self) -> None:
        self._content = {"text/html": ""}
        self._handle: Any = None

    def show(self) -> None:
        from IPython.display import display

        self._handle = display(self._content, raw=True, display_id=True)

    def update(self, stage: str | None, fraction_done: float) -> None:
        self._set_markup(f"<progress value='{fraction_done:.3f}'></progress> {html.escape(stage or '')}")

    def close(self) -> None:
        self._set_markup("")

    def _set_markup(self, markup: str) -> None:
        self._content = {"text/html": markup}
        if self._handle:
            self._handle.update(self._content, raw=True)
