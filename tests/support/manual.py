"""Run the examples of a manual, today's or an earlier release's."""

import doctest
import io
import json
import os
import random
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.support import (
    chats,
    child_environment,
    free_port,
    image_bytes,
    languages,
    media,
    run,
    write_bytes,
    write_jsonl,
    write_parquet,
    write_tar,
)

FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def shell_commands(script):
    """Each command's text. One goes on after a backslash, or while a quote is open."""
    command = ""
    for line in script.replace("\\\n", "").splitlines(keepends=True):
        command += line
        try:
            words = shlex.split(command, comments=True)
        except ValueError:
            continue
        if words:
            yield command, words
        command = ""
    assert not command


def follow(text, check_commands=True):
    """Run the fenced blocks in the current folder.

    A `text` block is what the last command or program printed, and `...` in it stands for any text.
    What commands print is not promised from release to release, so its check can be left out.
    A block that starts `# From NAME.py` is not run: its lines must be in that file.
    Nor is a `console` block, whose command runs until it is stopped.
    """
    blocks, printed = FENCED.findall(text), None
    assert blocks
    path, modules = [str(Path.cwd()), *sys.path], set()
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", path):
        try:
            for language, code in blocks:
                if language == "sh":
                    for command, words in shell_commands(code):
                        printed = _run_command(command, words)
                    printed = printed if check_commands else None
                elif language == "text":
                    if printed is not None or check_commands:
                        _check(code, printed)
                elif language == "console":
                    continue
                elif quoted := re.match(r"# From (\w+\.py)\n", code):
                    _check_quotes(code[quoted.end() :], Path(quoted[1]))
                elif named := re.match(r"# (\w+)\.py\n", code):  # A file to save.
                    Path(f"{named[1]}.py").write_text(code)
                    modules.add(named[1])
                else:
                    assert language == "python"
                    Path("example.py").write_text(code)
                    printed = _run_script("example.py")
        finally:
            for name in modules:  # Another page may save another file of the same name.
                sys.modules.pop(name, None)


def _check(shown, printed):
    is_same = doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
    assert is_same, f"The page shows:\n{shown}\nbut the example printed:\n{printed}"


def _check_quotes(code, file):
    """`...` parts one quote from the next. Indentation does not count."""
    source = " ".join(file.read_text().split())
    for quote in code.split("...\n"):
        assert " ".join(quote.split()) in source, f"{file} does not have:\n{quote}"


def _run_command(command, words):
    """What it prints. To save time, `catalog` and `python` run in this process."""
    match words:
        case ["catalog", *arguments]:
            outcome = run(*arguments)
            return outcome.ok() + outcome.stderr
        case ["python", script]:
            return _run_script(script)
        case ["export", *settings]:
            # Any other could point a client away from the test's own server.
            assert all(setting.startswith("SHARDCAT_") for setting in settings)
            os.environ.update(setting.split("=") for setting in settings)
        case ["make" | "pip", *_]:
            pass
        case ["torchrun", *arguments]:
            return torchrun(*arguments)
        case _:
            return _output_of("bash", "-ec", command)
    return ""


def torchrun(*arguments):
    """What the ranks print. They meet on the loopback interface."""
    loopback = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return _output_of(sys.executable, "-m", "torch.distributed.run", *loopback, *arguments)


def _run_script(path):
    with redirect_stdout(io.StringIO()) as output:
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()


def _output_of(*command):
    interface = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    environment = child_environment() | interface
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def require_tokenizers():
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("the tokenizers cannot be downloaded")


def require_trl(request):
    pytest.importorskip("trl")
    require_tokenizers()
    patch = request.getfixturevalue("monkeypatch")
    patch.setattr("datasets.config.HF_DATASETS_CACHE", Path.cwd() / "datasets")


def write_photos():
    for n, label in enumerate(["cats", "cats", "dogs", "unsorted"]):
        write_bytes(f"photos/{label}/{n}.jpg", image_bytes(media.photo(n, 30 + n, 40), "JPEG"))


def write_picture_chats():
    photo = image_bytes(media.photo(0, 30, 90), "JPEG")
    write_bytes("llava/images/1.jpg", photo)
    said = [{"from": "human", "value": "<image>\nWhat is it?"}, {"from": "gpt", "value": "Fog."}]
    write_bytes(
        "llava/chats.json", json.dumps([{"image": "1.jpg", "conversations": said}]).encode()
    )
    counted = [
        {"role": "user", "content": "Count to 3."},
        {"role": "assistant", "content": "1 2 3"},
    ]
    write_jsonl("texts/0.jsonl", [{"messages": counted}] * 3)
    pair = {"prompt": "What is it?", "chosen": "Fog.", "rejected": "A tall cat.", "image": photo}
    write_parquet("pairs/0.parquet", [pair] * 2)


def write_crawl():
    """In each language: 20 pages, 2 copies, a leak and spam. Later come a page and a copy."""
    draws, first, second = random.Random(0), [], []
    for language, question in languages.QUESTIONS.items():
        pages = [languages.page(language, draws) for _ in range(22)]
        pages[0] += " jürgen@müller.example"
        first += [
            *pages[:20],
            *pages[1:3],
            f"{pages[20]}\n{question}",
            f"Buy {language} now! " * 30,
        ]
        second += [pages[21], pages[3]]
    write_jsonl("crawl/2025.jsonl", [{"text": text} for text in first])
    write_jsonl("incoming/2026.jsonl", [{"text": text} for text in second])
    write_jsonl("eval.jsonl", [{"question": text} for text in languages.QUESTIONS.values()])
    chats.save_model()


def write_scenes():
    mask = np.tile(np.array([0, 1, 255], np.uint8), (30, 14))[:, :40]
    scene = {"jpg": image_bytes(media.photo(0, 30, 40), "JPEG"), "seg.png": image_bytes(mask)}
    write_tar("scenes/0.tar", {f"{n}.{end}": data for n in range(4) for end, data in scene.items()})


def write_speech_and_clips():
    for n in 1, 2:
        write_bytes(f"speech/{n}.flac", media.sound_bytes(media.tone(n), 8000))
        write_bytes(f"clips/class {n}/a.mp4", media.recording("mp4", "libx264", "aac", seconds=3))
    chapter = "LibriSpeech/dev-clean/7/10/7-10"
    write_bytes(f"{chapter}.trans.txt", b"7-10-0000 GOOD MORNING\n7-10-0001 GOOD NIGHT\n")
    for n in 0, 1:
        write_bytes(f"{chapter}-000{n}.flac", media.sound_bytes(media.warble(1 + n), 16000))
    write_bytes("talks/monday.flac", media.sound_bytes(media.warble(8), 16000))
    turns = (0.5, 2.0, "Good morning."), (3.25, 4.5, "Let us begin.")
    names = "audio_filepath", "offset", "duration", "text"
    rows = [dict(zip(names, ("monday.flac", *turn), strict=True)) for turn in turns]
    write_jsonl("talks/manifest.jsonl", rows)


def write_whisper(folder="openai/whisper-tiny"):
    """A far smaller one, with random weights. A folder is taken before a model of its name."""
    transformers = pytest.importorskip("transformers")
    from tokenizers.pre_tokenizers import ByteLevel

    marks = "endoftext", "startoftranscript", "en", "translate", "transcribe", "notimestamps"
    marks = [f"<|{mark}|>" for mark in marks]
    vocab = {token: at for at, token in enumerate([*marks, *sorted(ByteLevel.alphabet())])}
    tokenizer = transformers.WhisperTokenizer(
        vocab, [], pad_token=marks[0], extra_special_tokens=marks[1:]
    )
    extractor = transformers.WhisperFeatureExtractor()
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(vocab_size=len(vocab), d_model=8, **sizes, **ids)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
