"""`bisect --on-nan warn` reports each origin once, and the program goes on."""

import json
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from support import bisect, write

FAULTS = """
import threading
import mlx.core as mx

def work():
    for x in (1.0, -1.0, -2.0):
        print(mx.log(x).item(), mx.sqrt(x).item())

(worker := threading.Thread(target=work)).start()
worker.join()
work()
"""


def test_each_origin_is_reported_once_and_the_json_holds_the_first(tmp_path):
    script = write(tmp_path, FAULTS + "raise SystemExit(0)")
    done, report = bisect(tmp_path, "--on-nan", "warn", script)
    assert (done.returncode, done.stdout) == (1, ("0.0 1.0\n" + "nan nan\n" * 2) * 2)
    assert report["origin"]["op"] == "log" and done.stderr.count("Why ") == 2
    assert done.stderr.endswith("mlxnan: 2 faults reported above\n")


def test_a_guard_that_skips_still_does(tmp_path):
    source = """
    import mlx.core as mx, mlxnan
    state = [mx.array(4.0)]
    step = mlxnan.compile(lambda x: state.insert(0, mx.sqrt(x)) or state.pop(), state, state,
                          on_nan="skip")
    for x in (-1.0, -2.0, 9.0):
        step(mx.array(x))
        print(state[0].item())
    """
    done, report = bisect(tmp_path, "--on-nan", "warn", write(tmp_path, source))
    assert (done.returncode, done.stdout.split()) == (1, ["4.0", "4.0", "3.0"])
    assert report["origin"]["op"] == "sqrt"


def model_with_one_bad_word(folder):
    """The embedding of "bad" is NaN, and no answer can hold that word."""
    llama = pytest.importorskip("mlx_lm.models.llama")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<unk>", "bad", *"abcdef"]
    config = {"model_type": "llama", "hidden_size": 32, "num_hidden_layers": 1}
    config |= {"intermediate_size": 32, "num_attention_heads": 2, "rms_norm_eps": 1e-5}
    config |= {"vocab_size": len(words), "tie_word_embeddings": False}
    mx.random.seed(0)
    weights = dict(tree_flatten(llama.Model(llama.ModelArgs(**config)).parameters()))
    weights["model.embed_tokens.weight"][1] = mx.nan
    weights["lm_head.weight"][:2] = 0
    weights["lm_head.weight"][2] = -weights["lm_head.weight"][3]  # so one logit is above zero
    folder.mkdir()
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def complete(server, port, prompt):
    """Tries until the server listens."""
    while server.poll() is None:
        connection = HTTPConnection("127.0.0.1", port, timeout=200)
        try:
            body = json.dumps({"prompt": prompt, "max_tokens": 4})
            connection.request("POST", "/v1/completions", body)
            return json.load(connection.getresponse())["choices"][0]["text"]
        except ConnectionRefusedError:
            time.sleep(0.2)
        finally:
            connection.close()
    raise AssertionError("the server ended")


@pytest.mark.slow
def test_mlx_lm_server_reports_a_bad_request_and_keeps_serving(tmp_path):
    model, path, log = (
        model_with_one_bad_word(tmp_path / "m"),
        tmp_path / "r.json",
        tmp_path / "log",
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlxnan", "bisect", "--on-nan", "warn", "--json", path]
    command += ["-m", "mlx_lm", "server", "--model", model, "--host", "127.0.0.1", f"--port={port}"]
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors) as server:
        try:
            answer = complete(server, port, "a b c")
            assert answer and not json.loads(path.read_text())["found"]
            for prompt in ("a bad c", "bad d"):
                complete(server, port, prompt)
                assert complete(server, port, "a b c") == answer
            assert json.loads(path.read_text())["origin"]["input"] == "model.embed_tokens.weight"
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 1
        finally:
            server.kill()
    assert log.read_text().count("Why ") == 1 and "Traceback" not in log.read_text()
