import pytest

from tenserve import Settings
from tenserve.errors import SetupError
from tenserve.serving.repository.config import read_config
from tenserve.serving.repository.discovery import discover
from tenserve.serving.repository.naming import ModelFile
from tenserve.serving.repository.sources import resolve


def found(root, files, *arguments):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch()
    sources = [resolve(argument.replace("@", str(root))) for argument in arguments]
    models = discover(sources)
    return {name: [file.version for file in versions] for name, versions in models.items()}


@pytest.mark.parametrize(
    ("files", "arguments", "expected"),
    [
        (["a.onnx", "b.rten", "c.txt", "D.ONNX"], ["@"], {"a": [1], "b": [1], "D": [1]}),
        (["a/model.onnx", "b/onnx/model.onnx"], ["@"], {"a": [1], "b": [1]}),
        (["a/2/model.onnx", "a/10/model.rten"], ["@"], {"a": [2, 10]}),
        (["a/2/model.onnx", "a/10/model.rten"], ["@/a"], {"a": [2, 10]}),
        (["a/3/model.onnx/model.onnx"], ["@"], {"a": [3]}),
        (["a/3/model.onnx"], ["@/a/3/../3/model.onnx"], {"a": [3]}),
        (["a/model.onnx", "a/other.onnx"], ["x=@/a"], {"x": [1]}),
        (["a.onnx"], ["@/a.onnx", "@", "b=@/a.onnx"], {"a": [1], "b": [1]}),
        (["lr=0.1/a.onnx"], ["@/lr=0.1/a.onnx"], {"a": [1]}),
        (["..data/a.onnx", "._b.onnx", "c.onnx"], ["@"], {"c": [1]}),
        (["weights.bin"], ["@/weights.bin"], {"weights": [1]}),
        (["a/3/net.onnx"], ["@"], {"net": [1]}),
        (["a/1/net.onnx", "a/2/net.onnx"], ["@"], {"net": [1, 2]}),
        (["a/1/net.onnx", "a/2/net.onnx", "b/net.onnx"], ["@"], {"a-net": [1, 2], "b-net": [1]}),
        (["a/1/net.onnx", "b/2/net.onnx"], ["@"], {"a-net": [1], "b-net": [1]}),
        (["a/x.onnx", "b/x.onnx", "a-x.onnx"], ["@"], {"a-x": [1], "x.onnx": [1], "b-x": [1]}),
        (["p/a/model.onnx", "q/a/model.onnx"], ["@"], {"p-a": [1], "q-a": [1]}),
        (["a/model.onnx", "a/onnx/model.onnx"], ["@"], {"a": [1], "a-onnx": [1]}),
        (["a.onnx", "a.rten"], ["@"], {"a.onnx": [1], "a.rten": [1]}),
        (["t/encoder.onnx", "t/decoder.onnx"], ["x=@/t"], {"x-encoder": [1], "x-decoder": [1]}),
        (["m/stats.onnx"], ["@"], {"m-stats": [1]}),
        (["a\nb.onnx"], ["@"], {"a_b": [1]}),
        (["models--org--tiny/snapshots/0f3a/onnx/model.onnx"], ["@"], {"tiny": [1]}),
    ],
)
def test_names_and_versions(tmp_path, files, arguments, expected):
    assert found(tmp_path, files, *arguments) == expected


def test_a_link_keeps_its_own_name(tmp_path):
    (tmp_path / "chosen.onnx").symlink_to("blobs/3f2a")
    (tmp_path / "loop").symlink_to("loop")
    assert found(tmp_path, ["blobs/3f2a"], "@") == {"chosen": [1]}


@pytest.mark.parametrize(
    ("files", "argument", "words"),
    [
        ([], "@/absent", "no file or folder"),
        ([], "hf://owner", "must have the form"),
    ],
)
def test_a_wrong_layout_is_explained(tmp_path, files, argument, words):
    with pytest.raises(SetupError, match=words):
        found(tmp_path, files, argument)


def test_a_model_on_the_hub_is_fetched_and_named_after_its_repository():
    ((file,),) = discover([resolve("hf://Xenova/all-MiniLM-L6-v2")]).values()
    assert (file.name, file.path.parts[-2:]) == ("all-MiniLM-L6-v2", ("onnx", "model.onnx"))
    assert "Xenova/all-MiniLM-L6-v2" in file.aliases
    with pytest.raises(SetupError, match=r"the repository has onnx/model\.onnx"):
        resolve("hf://Xenova/all-MiniLM-L6-v2/absent.onnx")


def configured(folder, text, encoding="utf-8"):
    (folder / "model.toml").write_text(text, encoding, newline="\r\n")
    (folder / "labels.txt").write_text("chat\nbär \n\n", encoding, newline="\r\n")
    return read_config(ModelFile("m", 1, folder / "1" / "model.onnx"), Settings(run_timeout=7))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_models_settings_override_the_servers(tmp_path, encoding):
    config = configured(tmp_path, 'max_run_memory = "2 MiB"\nlabels.y = "labels.txt"', encoding)
    assert (config.max_run_memory, config.run_timeout) == (2**21, 7)
    assert config.labels == {"y": ["chat", "bär"]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_batchsize = 3", "max_batchsize: there is no such setting"),
        ("max_batch_size = 0", "max_batch_size: .* greater than or equal to 1"),
        ("run_timeout = nan", "run_timeout"),
        ("max_batch_size: 3", "line 1"),
        ('labels.y = "absent.txt"', "absent.txt"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, words):
    with pytest.raises(SetupError, match=f"model.toml: .*{words}"):
        configured(tmp_path, text)
