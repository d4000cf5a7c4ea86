import gzip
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
@pytest.mark.usefixtures("first_sizes")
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
def test_every_full_size_preset_is_planned_dry_and_fits():
    result = run_python(EXAMPLES / "plan_presets.py")
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()[2:]]
    expected = {f"`{name}.py`": "yes" for name in NAMES}
    assert (result.returncode, {row[0]: row[3] for row in rows}) == (0, expected), result.stderr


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
        pytest.param([["Clicks in May", *[""] * 39], CRITEO_ROW], id="title and no header"),
        pytest.param([map(str, range(40)), CRITEO_ROW], id="numbered columns"),
        pytest.param([["", *map(str, range(40))], ["0", *CRITEO_ROW]], id="numbered with index"),
        pytest.param([["|".join(CRITEO_ROW)]], id="bars"),
        pytest.param([[" ".join(CRITEO_ROW)]], id="spaces"),
        pytest.param([[" , ".join(CRITEO_ROW)]], id="commas among spaces"),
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
        ([[":".join(CRITEO_ROW)]], "Separate them with one of"),
        ([["1", "2"], CRITEO_ROW], "line 1: it has 2 fields"),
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


def documents_in(path, content):
    path.write_bytes(gzip.compress(content.encode()) if path.suffix == ".gz" else content.encode())
    return conversations._documents(path, byte_tokenizer())


TURNS = {"system": "Be brief", "prompt": "Hi, you; there", "completion": "Yes"}
MESSAGES = [{"role": "user", "content": TURNS["prompt"]}, {"role": "assistant", "content": "Yes"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps(TURNS)),
        ("a.json.gz", json.dumps([{"system": "Be brief", "messages": MESSAGES}])),
        ("a.csv", 'system,prompt,completion\nBe brief,"Hi, you; there",Yes\n'),
        ("a.CSV", 'My chats\n\nPrompt;Completion;System\n"Hi, you; there";Yes;Be brief\n'),
        ("a.tsv.gz", "id\tsystem\tprompt\tcompletion\n1\tBe brief\tHi, you; there\tYes\n"),
    ],
)
def test_each_form_of_a_conversation_gives_all_its_turns(name, content, tmp_path):
    expected = "system: Be brief</s>user: Hi, you; there</s>assistant: Yes</s>"
    assert documents_in(tmp_path / name, content) == [expected]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\na,b", "needs a header"),
        ("a.csv", "prompt,completion\nHi, you,Yes", "line 2: it has 3 fields, not 2"),
        ("a.csv", 'text\n"open\nmore', "a quote that is not closed"),
        ("a.jsonl", '{"text": "a", "system": "b"}', "line 1: .* no turns"),
        ("a.txt.GZ", "plain", "not a whole gzip file"),
    ],
)
def test_a_doubtful_conversation_is_refused_with_its_cause(name, content, message, tmp_path):
    with pytest.raises(training.InputError, match=message):
        documents_in(tmp_path / name, content)


def test_deep_images_keep_their_brightness_or_ask_what_white_is(tmp_path):
    def read(values, white=None):
        Image.fromarray(values).save(tmp_path / "a.tif")
        return np.asarray(images.read_image(tmp_path / "a.tif", white=white))[..., 0].tolist()

    shades = np.array([[0, 0.2, 1]], np.float32)
    assert read(shades) == [[0, 51, 255]]
    for values, white in [((4095 * shades).astype(np.uint16), 4095), (255 * shades, 255)]:
        assert read(values, white) == [[0, 51, 255]]
        with pytest.raises(training.InputError, match=f"from 0 to {white}.*--white"):
            read(values)


def test_masks_are_read_by_their_labels(tmp_path):
    def read(labels, dtype=np.uint8, palette=None, foreground=None):
        mask = Image.fromarray(np.array([labels], dtype))
        if palette:
            mask.putpalette(palette)
        mask.save(tmp_path / "a.png")
        return images.read_mask(tmp_path / "a.png", foreground).tolist()

    expected, colours = [[False, True]], [68, 1, 84, 253, 231, 36, 0, 0, 0]
    assert read([0, 1], np.uint16) == expected
    assert read([0, 1], palette=colours) == expected
    assert read([2, 0], palette=colours) == expected
    assert read([1, 2], foreground=[2]) == expected
    with pytest.raises(training.InputError, match=r"from 1 to 2 and no 0.*--foreground"):
        read([1, 2])


def save_images(folder, *names, size=(4, 4)):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", size, "red").save(folder / name)


def test_a_mask_of_another_size_is_named(tmp_path):
    save_images(tmp_path, "images/a.png", "images/b.png")
    save_images(tmp_path, "masks/a.png", size=(4, 2))
    save_images(tmp_path, "masks/b.png", size=(2, 2))
    data = unet.Masked(tmp_path / "images", tmp_path / "masks", 4)
    with pytest.raises(training.InputError, match=r"size \(4, 2\), but its image has \(4, 4\)"):
        data[0]
    with pytest.warns(UserWarning, match="differ in size"):
        assert data[1][1].tolist() == [[[1] * 4] * 4]


def test_classes_may_be_links_hold_any_format_and_come_divided(tmp_path, capsys):
    save_images(tmp_path, "elsewhere/a.jfif", "data/train/cat/a.avif", "data/train/cat/b.ppm")
    save_images(tmp_path, "data/val/dog/a.png", "data/train/.ipynb_checkpoints/a.png")
    (tmp_path / "data/train/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/train/cat/c.heic").touch()
    options = resnet.parse(["--data", str(tmp_path / "data")])
    data = resnet.read_data(options)
    assert ([label for _, label in data], data.held_out.labels) == ([0, 0, 1], [1])
    assert "c.heic" in capsys.readouterr().out
    save_images(tmp_path, "data/val/fox/a.png")
    with pytest.raises(training.InputError, match="has the class fox"):
        resnet.read_data(options)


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
