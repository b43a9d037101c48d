"""Images in prompts, against transformers' processors and models."""

import json
import shutil
import struct
import zlib

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

import specloom
from specloom.engine.model import inputs_of, loaded_of
from specloom.engine.vision import pictures
from specloom.errors import CheckpointError, RequestError
from support import tiny, vision
from support.hub import downloaded
from support.vision import answer, assert_same_answer, file_of, picture, processed, their_answer, user

CHAT = [
    user("Look: ", picture(0), " and ", picture(1, 24, 44), " too"),
    {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]},
    user("Which one is it?"),
]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    made = {}

    def get(model_type):
        if model_type not in made:
            folder = tmp_path_factory.mktemp(model_type)
            made[model_type] = folder, vision.saved(folder, model_type)
        return made[model_type]

    return get


def load(source, **options):
    return specloom.load(source, "float32", "cpu", **options)


def encoded(model):
    return inputs_of(model).images.encoder.encoded


@pytest.mark.parametrize("model_type", vision.FAMILIES)
def test_a_chat_with_images_is_answered_as_in_transformers_whatever_the_schedule(family, model_type):
    folder, module = family(model_type)
    model = load(folder)
    inputs = processed(model, CHAT)
    theirs = their_answer(module, inputs, 4)
    assert inputs_of(model).request(CHAT, inputs_of(model).defaults).ids == inputs["input_ids"][0].tolist()
    assert_same_answer(answer(model, CHAT), theirs)
    with torch.no_grad():
        tiny.assert_same(model(**inputs).logits, module(**inputs).logits)
    cramped = load(model, max_batch_tokens=7, speculate=2)
    other = [user(picture(2), "Hm?")]
    alone = [answer(model, prompt) for prompt in ("plain text", other)]
    together = cramped.generate_batch(["plain text", other, CHAT], 4, 0, ignore_eos=True, logprobs=0)
    for ours, expected in zip(together, [*alone, theirs], strict=True):
        assert_same_answer(ours, expected)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_5"])
def test_the_caches_know_an_image_by_its_content(family, model_type):
    model = load(family(model_type)[0])
    cold = load(model, prefix_cache=False)
    answer(model, [user(picture(0), "One?")])
    assert encoded(model) == 1
    again = [user(file_of(picture(0)), "Two?")]
    second = answer(model, again)
    assert encoded(model) == 1
    assert second.cached_tokens >= 16
    assert_same_answer(second, answer(cold, again))
    changed = picture(0)
    changed.putpixel((39, 27), (0, 0, 0))
    third = answer(model, [user(changed, "Two?")])
    assert encoded(model) == 2
    assert third.cached_tokens < 12
    assert_same_answer(third, answer(cold, [user(changed, "Two?")]))
    answer(model, [{"role": "system", "content": "Be brief."}, *again])
    assert encoded(model) == 2


def test_a_padded_batch_deals_its_images_to_its_prompts(family):
    folder, module = family("idefics3")
    model = load(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder, pad_token="<end>")
    texts = ["a<image>b<image>", "only text", "<image>c"]
    inputs = processor(
        text=texts, images=[[picture(0), picture(1, 9, 40)], [], [picture(2)]], padding=True, return_tensors="pt"
    )
    real = inputs["attention_mask"].bool()
    with torch.no_grad():
        tiny.assert_same(model(**inputs).logits[real], module(**inputs).logits[real])
    with pytest.raises(RequestError, match=r"input_ids has \d+ image tokens, but pixel_values makes"):
        model(inputs["input_ids"][:1], pixel_values=inputs["pixel_values"])


def test_text_alone_builds_no_tower_and_a_live_model_keeps_its_own(family):
    folder, module = family("qwen3_5")
    model = load(folder)
    model.generate("text", 2)
    assert loaded_of(model).tower._found is None
    inputs = processed(model, CHAT)
    tiny.assert_same(load(module)(**inputs).logits, model(**inputs).logits)


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(picture(), "JPEG", exif=exif)


def transparent():
    image = picture()
    image.putalpha(picture(1).convert("L"))
    return file_of(image)


@pytest.mark.parametrize(
    "make",
    [
        rotated,
        transparent,
        lambda: file_of(picture().convert("L")),
        lambda: file_of(picture().convert("CMYK"), "JPEG"),
        lambda: file_of(picture(), "WEBP"),
        lambda: file_of(picture().convert("P"), "GIF", transparency=3),
    ],
)
def test_photos_as_people_have_them(family, tmp_path, make):
    folder, module = family("qwen3_vl")
    model = load(folder)
    (path := tmp_path / "photo").write_bytes(make())
    for key, given in (("path", str(path)), ("url", vision.data_url(make())), ("image", Image.open(path))):
        chat = [{"role": "user", "content": [{"type": "image", key: given}, {"type": "text", "text": "?"}]}]
        assert_same_answer(answer(model, chat, 1), their_answer(module, processed(model, chat), 1))


def header_only(width, height):
    fields = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    data = file_of(picture())
    return data[:12] + fields + struct.pack(">I", zlib.crc32(fields)) + data[33:]


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ([file_of(picture())[:200]], "content.0: the image is damaged"),
        ([b"%!PS-Adobe-3.0 EPSF-3.0"], "is none of PNG, JPEG"),
        ([header_only(9000, 9000)], "9,000 by 9,000 pixels, past the limit"),
        ([header_only(50_000, 50_000)], "past the limit"),
        ([header_only(1, 900)], "at most 200 times the other"),
        ([header_only(8000, 8000)] * 9, "pixels in all"),
        ([picture()] * 65, "65 images, past the limit of 64"),
        ([picture()] * 64, "the prompt has|the images take"),
        ([bytes(pictures.MAX_BYTES + 1)], "bytes, past the limit"),
        ([7], "an image is a Pillow image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_cause(family, parts, words):
    model = load(family("llava")[0])
    with pytest.raises(RequestError, match=words):
        model.generate([user(*parts, "?")], 1)
    assert not loaded_of(model).tower.is_loaded


def test_text_that_spells_the_image_token_stays_text(family):
    model = load(family("llava")[0])
    ids = inputs_of(model).request([user("<image>", picture(), "<image>")], inputs_of(model).defaults).ids
    assert ids.count(model.tokenizer.convert_tokens_to_ids("<image>")) == 16
    assert model.tokenizer.decode(ids, skip_special_tokens=True).count("<image>") == 2


def test_a_checkpoint_whose_tower_is_absent_or_wrong_still_takes_text(family, tmp_path):
    folder = shutil.copytree(family("qwen3_5")[0], tmp_path / "model")
    tiny.edit_tensors(folder, lambda tensors: tensors.update({"model.visual.unheard_of": torch.ones(2)}))
    with pytest.raises(CheckpointError, match=r"no part of the vision tower uses model\.visual\.unheard_of"):
        answer(load(folder), CHAT)
    tiny.edit_tensors(folder, lambda tensors: {name: x for name, x in tensors.items() if "visual" not in name})
    model = load(folder)
    with pytest.raises(RequestError, match="has only the text model"):
        answer(model, CHAT)
    assert len(answer(model, "text").token_ids) == 4


def test_the_commands_take_images(family, tmp_path, cli, monkeypatch):
    folder, _ = family("llava")
    picture().save(path := tmp_path / "a photo.png")
    expected = load(folder).generate([user(picture(), "What?")], 3, 0)
    flags = ["--max-new-tokens", 3, "--temperature", 0, "--dtype", "float32"]
    outcome = cli("generate", folder, "What?", "--image", path, "--json", *flags)
    assert json.loads(outcome.out)["token_ids"] == expected.token_ids
    (script := tmp_path / "script").write_text(f"/image '{path}'\nWhat?\n/save {tmp_path / 'chat.json'}\n")
    with script.open() as lines:
        monkeypatch.setattr("sys.stdin", lines)
        assert cli("chat", folder, *flags).status == 0
    question, reply = json.loads((tmp_path / "chat.json").read_text())
    assert reply["content"] == expected.text
    assert load(folder).generate([question], 3, 0).token_ids == expected.token_ids
    assert "there is no image file" in cli("generate", folder, "What?", "--image", tmp_path / "absent.png").err


def test_smolvlm_describes_a_picture_as_in_transformers(tmp_path):
    """In one piece, since the default of 17 takes a minute on each side."""
    from support.serving import in_thread

    for path in downloaded("HuggingFaceTB/SmolVLM-256M-Instruct").glob("*.*"):
        (shutil.copy if path.name == "preprocessor_config.json" else lambda a, b: b.symlink_to(a))(
            path, tmp_path / path.name
        )
    tiny.edit_json(tmp_path / "preprocessor_config.json", do_image_splitting=False)
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((90, 50, 230, 190), "red")
    chat = [user(image, "What colour is the circle?")]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = transformers.AutoProcessor.from_pretrained(tmp_path).apply_chat_template(chat, **options)
    module = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    expected = module.generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    del module
    with load(tmp_path, max_context=512) as model, in_thread(model) as server:
        ours = model.generate(chat, 8, 0)
        chat[0]["content"][0] = {"type": "image_url", "image_url": {"url": vision.data_url(file_of(image))}}
        served = server.client.chat.completions.create(model="tiny", messages=chat, max_tokens=8, temperature=0)
    assert ours.token_ids == expected
    assert "red" in ours.text.lower()
    assert served.choices[0].message.content == ours.text
