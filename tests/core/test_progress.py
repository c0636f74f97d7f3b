import time
from unittest.mock import Mock

import pytest

from gapmed_bayes.core import progress


@pytest.fixture
def notebook_display(monkeypatch):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setattr("IPython.display.display", display := Mock())
    return display


def test_progress_displays_nothing_in_notebook_for_fast_task(notebook_display):
    with progress.show_progress(True) as callback:
        callback("Working", 0.5)
    notebook_display.assert_not_called()


def test_progress_displays_escaped_stage_then_clears_for_slow_task(notebook_display, monkeypatch):
    monkeypatch.setattr(progress, "_DISPLAY_DELAY_SECONDS", 0.01)
    with progress.show_progress(True) as callback:
        time.sleep(0.5)
        callback("<b>", 0.25)
    shown = [call.args[0]["text/html"] for call in notebook_display.return_value.update.call_args_list]
    assert shown[0] == "<progress value='0.250'></progress> &lt;b&gt;"
    assert shown[-1] == ""
