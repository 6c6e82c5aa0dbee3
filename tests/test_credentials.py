import shlex
import subprocess

import pytest

from fp16doctor import credentials

# Made up, and put together here so that no scanner takes them for real ones.
TOKEN, HEX = "hf_" + "MadeUp0123" * 3, "0123456789" * 4


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("--hub_token=abc --lr 1e-4", "--hub_token=$HUB_TOKEN --lr 1e-4"),
        ("--wandb-api-key 'a b' x", "--wandb-api-key $WANDB_API_KEY x"),
        ("+logger.apiKey=abc", "+logger.apiKey=$LOGGER_API_KEY"),
        ("--password='a,b c'", "--password=$PASSWORD"),
        (f"{TOKEN} -t {TOKEN}", "$HF_TOKEN -t $HF_TOKEN"),
        ("--token_openai Made-Up-0123456789 --api_key2 abc", "--token_openai $TOKEN_OPENAI --api_key2 $API_KEY_2"),
        ("--opts WANDB.KEY abc", "--opts WANDB.KEY $WANDB_KEY"),
        ("https://MadeUp0123456789@host/a", "https://$TOKEN@host/a"),
        (f"--wandb {HEX}", "--wandb $WANDB"),
        ("--db postgresql://me:abc@host/db", "--db postgresql://me:$PASSWORD@host/db"),
        ("'https://host/data?sig=abc&x=1'", "'https://host/data?sig='$SIG'&x=1'"),
        ("""'{"client_secret": "a c"}'""", """'{"client_secret": "'$CLIENT_SECRET'"}'"""),
        ("-H 'Authorization: Bearer abc'", "-H 'Authorization: Bearer '$AUTHORIZATION"),
    ],
)
def test_a_secret_becomes_a_variable(given, shown):
    assert " ".join(credentials.shell_words(shlex.split(given))) == shown


def test_other_arguments_stay_as_they_are():
    arguments = shlex.split(
        f"--tokenizer_name t5 --max_tokens 100 --pad_token '<pad>' --text_key body --revision {HEX} --use_auth_token "
        "True --max_token 512 --monitor_key val_loss_epoch --model_key resnet50 --eos_token '<|endoftext|>' "
        "--keyword x --token --push '' 'a $b' https://host:80/a@b"
    )
    assert " ".join(credentials.shell_words(arguments)) == shlex.join(arguments)


def test_a_shell_gives_the_arguments_back_once_the_variables_are_set():
    arguments = ["--token=abc", "x;rm -r y", "url?key=def&more"]
    line = f"TOKEN=abc KEY=def; printf '%s\\n' {' '.join(credentials.shell_words(arguments))}"
    assert subprocess.check_output(["sh", "-c", line], text=True).splitlines() == arguments


def test_text_loses_the_secrets_of_the_arguments_and_the_environment(monkeypatch):
    monkeypatch.setattr(credentials, "_known", {})
    monkeypatch.setenv("MY_SECRET", "open sesame")
    credentials.remember(["--token", "letmein1", "--key", "a"])
    assert (
        credentials.conceal(f"a letmein1, open sesame, login({TOKEN!r})") == "a $TOKEN, $MY_SECRET, login('$HF_TOKEN')"
    )
