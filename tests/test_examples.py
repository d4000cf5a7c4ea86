import importlib
import itertools
import json
from pathlib import Path

import conversations
import criteo
import dlrm
import images
import mingpt
import numpy as np
import pytest
import resnet
import torch
import training
import unet
from chat_model import byte_tokenizer
from parity import run_python, torchrun
from PIL import Image
from torch.testing import assert_close

from conformance.findings import findings_in

EXAMPLES = Path(__file__).parent.parent / "examples"
NAMES = ["llama", "qwen", "resnet", "dlrm", "mingpt", "unet"]
slow = pytest.mark.slow


def start(name, *arguments):
    example = importlib.import_module(name)
    options = example.parse([*map(str, arguments), *["--preset=tiny"] * (name == "llama")])
    return training.Training(example.prepare(options), options)


def first_steps():
    for name, mode in itertools.product(NAMES, ["eager", "compiled"]):
        is_quick = mode == "eager" and name in ("qwen", "dlrm")
        yield pytest.param(name, mode, marks=[slow] * (not is_quick))


@pytest.mark.parametrize(("name", "mode"), list(first_steps()))
def test_first_steps_follow_cpu_and_then_compile_nothing(name, mode):
    # The rate is small, since AdamW takes a full step even along a gradient that is only rounding.
    common = ["--steps=5", "--rate=1e-5"]
    expected = list(start(name, "--device=cpu", *common).steps())
    actual = []
    with torch.tpu.capture_programs() as programs:
        for loss in start(name, *common, *["--compile"] * (mode == "compiled")).steps():
            actual.append(loss.cpu())
            if len(actual) == 3:
                torch.tpu.reset_stats()
    assert findings_in(programs) == []
    assert torch.tpu.stats()["compiles"] == 0
    assert_close(actual, expected, rtol=1e-3, atol=0)


@pytest.mark.slow
def test_a_resumed_run_ends_where_the_whole_one_does(tmp_path):
    (whole := start("dlrm", "--steps=4", "--output", tmp_path / "whole")).run()
    start("dlrm", "--steps=2", "--output", tmp_path).run()
    (resumed := start("dlrm", "--steps=4", "--resume", "--output", tmp_path)).run()
    assert_close(resumed.model.state_dict(), whole.model.state_dict())


def losses_of(result):
    assert result.returncode == 0, result.stderr
    words = result.stdout.split("The loss went from ")[1].split()
    return float(words[0]), float(words[2].rstrip("."))


@slow
@pytest.mark.parametrize("name", NAMES)
def test_with_no_arguments_an_example_learns(name, tmp_path):
    result = run_python(EXAMPLES / f"{name}.py", cwd=tmp_path, TORCH_TPU_FALLBACK="error")
    first, last = losses_of(result)
    assert last < 0.7 * first
    assert (tmp_path / "runs" / name / "checkpoint.pt").exists()


@slow
@pytest.mark.parametrize(
    ("name", "ranks", "split"), [("llama", 2, 1), ("llama", 2, 2), ("qwen", 4, 2)]
)
def test_a_sharded_chat_model_follows_one_process_and_can_be_talked_to(
    name, ranks, split, tmp_path
):
    def sharded(*arguments):
        cache = str(tmp_path / "cache")
        return torchrun(ranks, *arguments, f"--tensor-parallel={split}", TORCH_TPU_CACHE_DIR=cache)

    train = [EXAMPLES / f"{name}.py", "--preset=tiny", "--tokens=2", "--output", tmp_path]
    expected = losses_of(run_python(*train, "--device=cpu", "--batch=2", "--steps=10"))
    train += [f"--batch={2 * split // ranks}"]
    first, _ = losses_of(sharded(*train, "--steps=5"))
    _, last = losses_of(sharded(*train, "--steps=10", "--resume"))
    assert (first, last) == pytest.approx(expected, abs=2e-3)
    talk = [train[0], "--chat", "--model", tmp_path / "model", "--prompt=Hi", "--tokens=3"]
    assert sharded(*talk).stdout == run_python(*talk, "--device=cpu").stdout != ""


@slow
def test_resnet_trains_on_a_folder_with_ddp_and_classifies_with_real_weights(tmp_path):
    from sklearn.datasets import load_sample_images

    for kind, picture in zip(["building", "flower"], load_sample_images().images, strict=True):
        (tmp_path / "data" / kind).mkdir(parents=True)
        for shift in range(5):
            Image.fromarray(picture[:, shift:]).save(tmp_path / f"data/{kind}/{shift}.JPG")
    script, flower = EXAMPLES / "resnet.py", tmp_path / "data/flower/0.JPG"
    options = ["--data", tmp_path / "data", "--steps=5", "--batch=4", "--output", tmp_path]
    result = torchrun(2, script, *options)
    assert "in order: building, flower" in result.stdout
    losses_of(result)
    ours, theirs = (
        run_python(script, "--classify", flower, f"--device={d}") for d in ("tpu", "cpu")
    )
    assert ours.stdout == theirs.stdout != "", ours.stderr


@slow
def test_every_full_size_preset_is_planned_dry(stand_in_plugin):
    result = run_python(EXAMPLES / "plan_presets.py", TPU_LIBRARY_PATH=stand_in_plugin)
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()[2:]]
    assert (result.returncode, [row[0] for row in rows]) == (0, NAMES), result.stderr
    # The stand-in's figures are the CPU compiler's, so a fit here says nothing of a TPU.
    assert {row[0]: row[-1] for row in rows} == dict.fromkeys(NAMES, "yes"), result.stdout
    assert all(int(row[3]) > 0 and float(row[4].split()[0]) > 0 for row in rows), result.stdout


def as_saved_on_windows(text):
    return ("\ufeff" + text.replace("\n", "\r\n\r\n")).encode()


def test_criteo_rows_as_spreadsheets_save_them(tmp_path):
    def read(content):
        (tmp_path / "rows").write_bytes(content)
        return dlrm.read_data(dlrm.parse(["--data", str(tmp_path / "rows")])).tensors

    rows = "".join("\t".join([label, "3", *[""] * 12, *["a1"] * 26]) + "\n" for label in "01")
    header = ";".join(["label", *(f"I{i}" for i in range(39))]) + "\n"
    clean = read(rows.encode())
    assert clean[2].tolist() == [0, 1]
    assert_close(read(as_saved_on_windows(header + rows.replace("\t", ";"))), clean)
    with pytest.raises(training.InputError, match="line 3: it has 2 fields, not 40"):
        read((rows + "1\t2\n").encode())
    assert_close(read(rows.replace("\n", "\t\n").encode()), clean)
    with pytest.raises(training.InputError, match=r"line 2: .* 'a1'"):
        read((header + ";".join(["a1"] * 40)).encode())
    with pytest.raises(training.InputError, match="not UTF-8"):
        read(rows.encode("utf-16"))


CRITEO_ROW = ["1", "25000", *map(str, range(12)), "café", *(f"{i:08x}" for i in range(25))]


def read_criteo(folder, *lines):
    (folder / "rows.csv").write_text("".join(";".join(line) + "\n" for line in lines))
    return list(criteo.read_rows(folder / "rows.csv"))


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param([CRITEO_ROW], id="plain"),
        pytest.param([criteo.NAMES[::-1], CRITEO_ROW[::-1]], id="reordered"),
        pytest.param([["", *criteo.NAMES], ["7", *CRITEO_ROW]], id="index column"),
        pytest.param([[*criteo.NAMES, "note"], [*CRITEO_ROW, "x"]], id="further column"),
        pytest.param([["Clicks in May"], [], criteo.NAMES, CRITEO_ROW], id="title"),
        pytest.param([["sep=", ""], CRITEO_ROW], id="named delimiter"),
        pytest.param([["1.0", "25000.0", *CRITEO_ROW[2:]]], id="floats"),
        pytest.param([[*CRITEO_ROW[:14], "cafe\u0301", *CRITEO_ROW[15:]]], id="combining accent"),
    ],
)
def test_each_form_of_a_criteo_row_gives_its_values(lines, tmp_path):
    assert read_criteo(tmp_path, *lines) == [(1, [25000, *range(12)], CRITEO_ROW[14:])]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([["1", "25.000", *CRITEO_ROW[2:]]], "line 1: I1 is '25.000', which may be thousands"),
        ([["1", "n/a", *CRITEO_ROW[2:]]], "line 1: I1 is 'n/a'"),
        ([["1", "inf", *CRITEO_ROW[2:]]], "line 1: I1 is 'inf'"),
        ([CRITEO_ROW, ["", *CRITEO_ROW[1:]]], "line 2: the label is ''"),
        ([criteo.NAMES[:-1], CRITEO_ROW[:-1]], "line 1: the header lacks C26"),
        ([['"1'], *[CRITEO_ROW] * 1000], "a quote that is not closed"),
    ],
)
def test_a_doubtful_criteo_row_is_refused_with_its_cause(lines, message, tmp_path):
    with pytest.raises(training.InputError, match=message):
        read_criteo(tmp_path, *lines)


def test_text_reads_the_same_from_windows_and_keeps_its_spaces(tmp_path):
    text = "Un café\u00a0noir. \n" * 4
    (tmp_path / "a.txt").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    (windows,) = mingpt.prepare(mingpt.parse(["--data", str(tmp_path / "a.txt")])).data.tensors
    assert bytes([*windows[:-1, 0], *windows[-1]]).decode() == text


def test_jsonl_as_editors_save_it(tmp_path):
    def read(content):
        (tmp_path / "a.JSONL").write_bytes(content)
        return conversations.read_rows(tmp_path / "a.JSONL", byte_tokenizer(), 8).tensors[0]

    turns = [{"role": "user", "content": "é\u2028"}]
    rows = "".join(
        json.dumps(row, ensure_ascii=False) + "\n" for row in [{"text": "ab"}, {"messages": turns}]
    )
    clean = read(rows.encode())
    assert byte_tokenizer().decode(clean[0, :3]) == "ab</s>"
    assert_close(read(as_saved_on_windows(rows)), clean)
    with pytest.raises(training.InputError, match="line 3"):
        read((rows + '{"title": "x"}').encode())
    with pytest.raises(training.InputError, match="line 3, column 2: Expecting property name"):
        read((rows + "{'text': 'x'}").encode())
    assert_close(read(json.dumps([{"text": "ab"}, {"messages": turns}], indent=2).encode()), clean)
    with pytest.raises(training.InputError, match="row 2: a row needs"):
        read(b'[{"text": "ab"}, {"text": null}]')


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGBA", "I;16"])
def test_grey_and_transparent_images_read_as_plain_ones(mode, tmp_path):
    grey = np.array([[0, 90], [200, 255]], np.uint8)
    image = (
        Image.fromarray(grey.astype(np.uint16) * 257)
        if mode == "I;16"
        else Image.fromarray(grey).convert(mode)
    )
    if "A" in mode:
        image.putpixel((1, 1), 0)
    image.save(tmp_path / "a.PNG")
    (tmp_path / "._a.png").write_text("a resource fork")
    (found,) = images.find_images(tmp_path)
    assert np.array_equal(images.read_image(found), np.stack([grey] * 3, 2))


def test_an_image_with_no_mask_or_class_is_named(tmp_path):
    for name in ("images/a.jpg", "images/b.jpg", "masks/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("L", (4, 4), 1).save(tmp_path / name)
    with pytest.raises(training.InputError, match=r"b\.jpg has no mask"):
        unet.Masked(tmp_path / "images", tmp_path / "masks", 4)
    assert unet.Masked(tmp_path / "masks", tmp_path / "masks", 4)[0][1].all()
    with pytest.raises(training.InputError, match=r"a\.jpg has no class"):
        resnet.read_data(resnet.parse(["--data", str(tmp_path / "images")]))


def test_packed_documents_have_the_loss_that_they_have_alone(tmp_path):
    texts = ["abc", "a longer document that is divided", "de", "fgh", "ijklmnopq"]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))

    def loss_of_all(*arguments):
        run = start(
            "qwen", "--preset=experts", "--length=16", "--data", tmp_path / "a.jsonl", *arguments
        )
        tensors = [tensor.to(run.options.device) for tensor in run.task.data.tensors]
        return len(tensors[0]), run.task.loss(run.model, *tensors).item()

    (rows, alone), (packed_rows, packed) = loss_of_all("--device=cpu"), loss_of_all("--pack")
    assert (rows, packed_rows, packed) == (7, 5, pytest.approx(alone, rel=1e-5))
