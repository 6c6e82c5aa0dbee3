import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from fp16doctor import InputError
from fp16doctor.workload.hub_batches import read_texts
from tests.zoo import CASES

CLASS = """
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
    def forward(self, x):
        return {"out": nn.functional.layer_norm(self.first(x), [8])}
"""
TOKENS = "class Text(nn.Embedding):\n    def __init__(self): super().__init__(5, 8)\n"


def scan(cli, *arguments):
    result = cli("scan", *arguments, "--steps", 2, "--json", "report.json")
    assert result.exit_code in (0, 1), result.stderr
    return json.loads(Path("report.json").read_text())


def test_a_model_file_imports_its_neighbours_and_may_have_a_bom_and_crlf(cli):
    Path("project").mkdir()
    Path("project/its_neighbour.py").write_text((CASES / "silent_norm.py").read_text())
    Path("project/model.py").write_bytes(
        b"\xef\xbb\xbfimport argparse\r\nargparse.ArgumentParser().parse_args()\r\nfrom its_neighbour import *\r\n"
    )
    assert scan(cli, "project/model.py")["findings"][0]["file"].endswith("its_neighbour.py")


def test_a_bare_class_runs_on_made_up_data_and_the_report_says_so(cli):
    Path("net.py").write_text(CLASS)
    caveats = " ".join(scan(cli, "net.py", "--input-shape", "4, 8")["run"]["caveats"])
    assert all(words in caveats for words in ("data is made up", "loss is made up", "untrained"))
    assert "--input-shape" in cli("scan", "net.py").stderr
    Path("net.py").write_text(CLASS + TOKENS)
    assert "it has Net, Text" in cli("scan", "net.py", "--input-shape", "4,8").stderr
    assert scan(cli, "net.py:Text", "--input-shape", "4,9", "--input-dtype", "int64")["verdict"] == "safe"


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_a_checkpoint_shows_the_fault_that_untrained_weights_hide(cli, name):
    Path("net.py").write_text(CLASS)
    weights = {"first.weight": torch.randn(8, 8) * 4e4, "first.bias": torch.zeros(8)}
    if name.endswith(".pt"):
        torch.save({"epoch": 3, "state_dict": {f"module.{key}": value for key, value in weights.items()}}, name)
    else:
        safetensors.torch.save_file(weights, name)
    report = scan(cli, "net.py", "--input-shape", "4,8", "--checkpoint", name)
    assert report["findings"][0]["module"] == "first"
    assert "untrained" not in " ".join(report["run"]["caveats"])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (nn.Linear(8, 8), "pickled objects"),
        ({"first.bias": torch.zeros(8)}, "lacks 1 tensors"),
        ({"first.weight": torch.zeros(2, 2), "first.bias": torch.zeros(8)}, "size mismatch"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(cli, saved, message):
    Path("net.py").write_text(CLASS)
    torch.save(saved, "weights.pt")
    result = cli("scan", "net.py", "--input-shape", "4,8", "--checkpoint", "weights.pt")
    assert (result.exit_code, message in result.stderr) == (2, True)


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 8}
SOUND = {
    "conv_dim": [8],
    "conv_stride": [320],
    "conv_kernel": [400],
    "num_conv_pos_embedding_groups": 2,
    "pad_token_id": 0,
}
ARCHITECTURES = {
    "LlamaForCausalLM": SMALL,
    "BertForMaskedLM": SMALL,
    "BertForSequenceClassification": SMALL,
    "BertModel": SMALL,
    "T5ForConditionalGeneration": {
        "d_model": 16,
        "d_ff": 16,
        "num_layers": 1,
        "vocab_size": 8,
        "decoder_start_token_id": 0,
    },
    "ViTForImageClassification": SMALL | {"image_size": 32},
    "Wav2Vec2ForCTC": SMALL | SOUND,
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_transformers_folder_is_scanned_with_a_loss_for_its_task(cli, architecture):
    torch.manual_seed(0)
    cls = getattr(transformers, architecture)
    cls(cls.config_class(**ARCHITECTURES[architecture])).save_pretrained("folder")
    words = Tokenizer(
        models.WordLevel(
            {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[MASK]", "the", "a", "of", "and", "to"])}, "[UNK]"
        )
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", mask_token="[MASK]")
    tokenizer.save_pretrained("folder")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("folder")
    report = scan(cli, "folder")
    assert report["verdict"] == "safe", report["findings"]
    assert "made up" in report["run"]["caveats"][0]
    if architecture == "LlamaForCausalLM":
        Path("mine.txt").write_text("the a of\nand to the a\n")
        assert scan(cli, "folder", "--data", "mine.txt")["run"]["caveats"] == []


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffone, two\r\n\r\nthré\r\n"),
        ("a.csv", 'id,text\r\n1,"one, two"\r\n2,thré\r\n'),
        ("a.jsonl", '{"text": "one, two"}\n{"text": "thré"}'),
    ],
)
def test_text_files_as_people_save_them(name, content):
    Path(name).write_bytes(content.encode())
    assert read_texts(Path(name)) == ["one, two", "thré"]
    Path(name).write_bytes(content.encode("utf-16"))
    with pytest.raises(InputError, match="not UTF-8"):
        read_texts(Path(name))
