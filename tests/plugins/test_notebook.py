"""The extension and the cell magic, in a real Jupyter kernel."""

import os
import sys

import pytest
from support import environment

manager = pytest.importorskip("jupyter_client.manager")


@pytest.fixture
def run(tmp_path):
    """Runs a cell, and returns its status and all that it shows."""
    kernel = manager.KernelManager(transport="ipc", ip=os.path.join("/tmp", f"k{os.getpid()}"))
    kernel.kernel_spec.argv[0] = sys.executable
    kernel.start_kernel(cwd=tmp_path, env=environment({"IPYTHONDIR": str(tmp_path)}))
    client = kernel.client()
    client.start_channels()
    client.wait_for_ready(timeout=120)

    def run_cell(source):
        shown = []

        def keep(message):
            content = message["content"]
            shown.extend(content.get("traceback", []))
            shown.append(content.get("text", "") + content.get("data", {}).get("text/plain", ""))

        reply = client.execute_interactive(source, output_hook=keep, timeout=120)
        parts = [part for part in shown if part and "at replay" not in part]  # progress, if slow
        return reply["content"]["status"], "\n".join(parts)

    yield run_cell
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


def test_the_magic_watches_one_cell_and_the_extension_all_later_ones(run):
    assert run("import mlx.core as mx, mlxnan\nx = mx.array([4.0, -1.0])") == ("ok", "")

    status, text = run("%%mlxnan\n\ny = mx.sqrt(x)\nprint(y)")
    assert status == "error" and text.startswith("NaN in sqrt"), text
    assert "Cell 2, line 3" in text and "3 | y = mx.sqrt(x)" in text
    assert text.endswith("Raised at Cell 2, line 4: print(y)") and len(text.splitlines()) < 20
    assert run("%%mlxnan\nz = x * 2\nz.tolist()") == ("ok", "[8.0, -2.0]")
    assert run("mx.log(x).tolist()[1]") == ("ok", "nan")
    assert "invalid choice" in run("%%mlxnan --on-nan stop\n1")[1]

    assert run("%load_ext mlxnan") == ("ok", "")
    assert run("def f(x):\n    return mx.log(x)\n\ny = f(x)") == ("ok", "")
    status, text = run("y + 1")
    assert text.startswith("NaN in log") and "Cell 7, line 2 in f" in text, text
    assert "Traceback" not in text and "array(" not in text

    status, text = run("bad = mx.sqrt(x)\nassert not mx.isnan(bad).any()")
    assert status == "error" and "AssertionError" in text and "Cell 9, line 1" in text, text
    assert run("gaps = mx.array([1, float('nan')]) * 2\nmx.eval(gaps)") == ("ok", "")
    assert "NaN" not in run("typo")[1]
    assert run("mx.nan_to_num(gaps).tolist()") == ("ok", "[2.0, 0.0]")

    status, text = run("%%mlxnan --on-nan warn\nmx.log(x)")
    assert status == "ok" and "RuntimeWarning" in text and "array([1.38" in text, text
    assert run("%%mlxnan\nx * 2;") == ("ok", "")
    assert run("%%mlxnan\nmx.log(x)")[1].count("NaN in log") == 1

    loop = "for x in 1.0, -1.0:\n    w = w - mx.grad(lambda w: mx.sqrt(w * x))(w)\n    w.item()"
    status, text = run(f"%%mlxnan --on-nan skip\nw = mx.array(4.0)\n{loop}\nprint(w.item())")
    assert status == "ok" and "3.75" in text and "skipped 1 of 2 steps: 2" in text, text
    run("x = mx.array([4.0, -1.0])")

    assert run("%unload_ext mlxnan") == ("ok", "")
    assert run("mx.log(x).tolist()[1]") == ("ok", "nan")
