"""The commands, as a user sees them."""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib import metadata

import pytest

import cobia as cb
from cobia import cli
from cobia.cli import info, main
from tests.models.checkpoints import (
    PHOTO,
    TINY,
    edit_json,
    real_llama,
    real_resnet,
    write_llama,
    write_resnet,
    write_tokenizer,
)

AS_MODULE = "import runpy; runpy.run_module('cobia', run_name='__main__')"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet")
    write_resnet(folder, **TINY)
    return str(folder)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_llama(folder)
    write_tokenizer(folder)
    return str(folder)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_classify_labels_the_photo(run_python, where):
    env = NO_GPU if where == "cpu" else {}
    result = run_python(AS_MODULE, "classify", PHOTO, "--model", real_resnet(), env=env, emulate=False)
    heading, name, best, *others = result.stdout.splitlines()
    assert f" on {where} in " in heading
    assert (name, best.split()[1], len(others)) == (str(PHOTO), "espresso", 4)


def test_a_bad_photo_does_not_stop_the_others(tiny, device, capsys):
    assert (
        main(["classify", "absent.jpg", str(PHOTO), "--model", tiny, "--device", device, "--top", "99"]) == 1
    )
    out, err = capsys.readouterr()
    assert err == "cobia: absent.jpg does not exist\n"
    assert f" on {device} in float32" in out
    shares = [float(share) for share in re.findall(r"([\d.]+)%", out)]
    assert len(shares) == 5
    assert shares == sorted(shares, reverse=True)
    assert sum(shares) == pytest.approx(100, abs=0.3)


def test_generate_answers(run_python):
    arguments = "What is the capital of France?", "--model", real_llama(), "--dtype", "float32"
    result = run_python(AS_MODULE, "generate", *arguments, emulate=False)
    assert result.stdout == "The capital of France is Paris.\n"
    assert re.search(r"7 out; .* tokens/s$", result.stderr)


def test_generate_hands_on_its_options(talker, capsys):
    def printed(*options):
        assert (
            main(["generate", "Hi", "--model", talker, "--device", "cpu", "--max-tokens", "9", *options]) == 0
        )
        return capsys.readouterr().out

    def expected(prompt, *sampling):
        return model.tokenizer.decode(model.generate(prompt, 9, *sampling)) + "\n"

    model = cb.models.load(talker, "cpu")
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    assert printed("--system", "Be brief") == expected(model.tokenizer.chat(chat))
    drawn = printed("--raw", "--temperature", "2", "--top-k", "30", "--top-p", "0.5", "--seed", "7")
    cb.manual_seed(7)
    assert drawn == expected(model.tokenizer.encode("Hi"), 2, 30, 0.5)
    assert printed("--temperature", "9") != printed("--temperature", "9")


def test_generate_quantises(talker, capsys):
    options = "--device", "cpu", "--max-tokens", "9", "--raw", "--quantize", "int4"
    assert main(["generate", "Hi", "--model", talker, *options]) == 0
    model = cb.models.load(talker, "cpu", quantize="int4")
    out, err = capsys.readouterr()
    assert out == model.tokenizer.decode(model.generate(model.tokenizer.encode("Hi"), 9)) + "\n"
    assert "in float32, with int4 weights" in err


def test_a_model_of_the_wrong_kind(tiny, talker, capsys):
    assert main(["generate", "Hi", "--model", tiny, "--device", "cpu"]) == 1
    assert "is not a language model" in capsys.readouterr().err
    assert main(["classify", str(PHOTO), "--model", talker, "--device", "cpu"]) == 1
    assert "is not an image classifier" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["paint"], "invalid choice"),
        (["classify"], "PHOTO"),
        (["classify", "a.jpg", "--top", "0"], "positive"),
        (["classify", "a.jpg", "--dtype", "int8"], "int8"),
        (["classify", str(PHOTO), "--device", "tpu"], "unknown device"),
        (["classify", str(PHOTO), "--device", "cuda:99"], "cuda:99"),
        (["classify", str(PHOTO), "--model", "./absent"], "does not exist"),
        (["classify", "absent.jpg", "--model", "./absent"], "absent.jpg does not exist"),
        (["classify", str(PHOTO), "--model", str(PHOTO)], "is not a folder"),
        (["classify", str(PHOTO), "--model", str(PHOTO.parent)], "has no config.json"),
        (["info", "one\ntwo"], "unrecognized"),
        (["cache", "wipe"], "clear"),
        (["cache", "clear", ".."], "kernels"),
        (["generate", "Hi", "--model", "./absent", "--temperature", "nan"], "temperature must be"),
        (["generate", "Hi", "--model", "./absent", "--top-p", "2"], "top_p must be"),
        (["generate", "Hi", "--seed", "9" * 30], "64 bits"),
        (["generate"], "PROMPT"),
        (["generate", "Hi", "--raw", "--system", "Be brief"], "not allowed with"),
        (["generate", "Hi", "--max-tokens", "-1"], "positive"),
        (["bench", "nothing-like-this"], "--list"),
        (["bench", "--json", "absent/out.json"], "cannot write"),
        (["bench", "--plot", "chart.doc"], ".png"),
    ],
    ids=lambda value: str(value).replace(str(PHOTO.parent), "examples"),
)
def test_a_mistake_gives_one_line(capsys, arguments, message):
    try:
        status = main(arguments)
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status
    assert message in line


def findings(text):
    return {line[:17].strip(): line[17:] for line in text.splitlines()}


def test_info(capsys):
    assert main(["info"]) == 0
    found = findings(capsys.readouterr().out)
    assert found["cobia"].startswith(cb.__version__)
    assert "compute capability" in found["cuda:0"]
    assert re.match(r"1[23]\.\d+ at .*nvrtc", found["NVRTC"])


def test_info_without_the_cuda_extra(run_python):
    result = run_python(f"import sys; sys.modules['cuda'] = None; {AS_MODULE}", "info", emulate=False)
    found = findings(result.stdout)
    assert found["Default device"] == "cpu"
    for title in ("Driver", "NVRTC", "cuBLASLt", "cuDNN"):
        assert re.match("missing: .*pip install.*cuda12", found[title])


def test_info_outlives_a_broken_library(capsys, monkeypatch):
    monkeypatch.setattr("cobia.cudnn.loader.load", lambda: 1 / 0)
    assert main(["info"]) == 0
    found = findings(capsys.readouterr().out)
    assert found["cuDNN"].startswith("broken: ZeroDivisionError")
    assert "Cache" in found


@pytest.mark.parametrize(
    ("wheels", "wanted"),
    [
        ({"torch": "2.13.0+cpu"}, "no wheel"),
        ({"cuda-bindings": "12.9.4", "torch": "2.11.0+cu128"}, "CUDA 12: cuda-bindings, torch"),
        (
            {"cuda-bindings": "13.0.3", "cupy-cuda12x": "14.0.0"},
            "mixed: CUDA 12: cupy-cuda12x; CUDA 13: cuda-b",
        ),
        (
            {"nvidia-cudnn-cu12": "9.19.0", "torch": "2.11.0"},
            "mixed: CUDA 12: nvidia-cudnn-cu12; CUDA 13: torch",
        ),
    ],
)
def test_info_names_wheels_for_different_cudas(monkeypatch, wheels, wanted):
    def version(name):
        if name not in wheels:
            raise metadata.PackageNotFoundError(name)
        return wheels[name]

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.setattr(
        metadata, "requires", lambda name: [] if "+" in wheels[name] else ["nvidia-cudnn-cu13"]
    )
    assert info._builds().startswith(wanted)


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_help_explains_every_argument(command, capsys):
    parser = argparse.ArgumentParser()
    cli._COMMANDS[command].configure(parser)
    assert [action.dest for action in parser._actions if not action.help] == []
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: cobia {command}")


def test_a_label_cannot_command_the_terminal(tiny, tmp_path, capsys):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "config.json", id2label=dict.fromkeys("01234", "\x1b[2J\ncat"))
    assert main(["classify", str(PHOTO), "--model", str(folder), "--device", "cpu", "--top", "1"]) == 0
    assert capsys.readouterr().out.endswith("%  \\x1b[2J cat\n")


def start(*arguments, **streams):
    command = [sys.executable, "-m", "cobia", *map(str, arguments)]
    env = os.environ | NO_GPU | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, **streams)


@pytest.mark.parametrize("command", ["info", "cache", "bench --list", "classify {photo} --model {tiny}"])
def test_a_closed_pipe_ends_it_in_silence(command, tiny):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(*(word.format(photo=PHOTO, tiny=tiny) for word in command.split()), stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == (b"", 1)


def test_a_full_disk_gives_one_line():
    with open("/dev/full", "w") as full:
        process = start("cache", stdout=full)
    (line,) = process.communicate()[1].splitlines()
    assert (b"No space left" in line, process.returncode) == (True, 1)


def test_ctrl_c_gives_no_traceback(talker):
    # A background job inherits SIGINT as ignored, and a handler is reset to the default by exec.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start("generate", "Hi", "--model", talker, "--max-tokens", 2000, stdout=subprocess.PIPE)
    signal.signal(signal.SIGINT, previous)
    os.read(process.stdout.fileno(), 1)
    process.send_signal(signal.SIGINT)
    assert (len(process.communicate()[1].splitlines()), process.returncode) == (1, 130)
