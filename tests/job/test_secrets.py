"""Secrets stay out of generated files and reports, and what only looks like one is accepted. All keys are made up."""

import json
import random
import string
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mnlaunch.cli.app import app
from mnlaunch.findings import UsageError
from mnlaunch.job.load import job_from
from mnlaunch.job.secrets import redact

HEX = "0a1b2c3d" * 5
MIXED = "Zq7xK2mP9vB4nR8tW3yL6cF1hJ5dG0sA"
WORD = "hunter22"

SECRET_LINES = [
    (f"wandb login {HEX}", HEX),
    (f"wandb login --relogin --host https://wandb.example.com '{HEX}'", HEX),
    (f"module load x && python -m wandb login \\\n  local-{HEX}", HEX),
    (f"hf auth login --token {WORD} --add-to-git-credential", WORD),
    (f"huggingface-cli login --token={WORD}", WORD),
    (f"docker login -u me -p {WORD} registry.example.com", WORD),
    (f"docker login nvcr.io -u '$oauthtoken' -p{WORD}", WORD),
    (f'apptainer registry login --password "two {WORD}" docker://x', WORD),
    (f"echo {WORD} | docker login --password-stdin", WORD),
    (f"gh auth login --with-token <<< {WORD}", WORD),
    (f"sshpass -p {WORD} scp a b:", WORD),
    (f"tool --api-key {WORD}", WORD),
    (f"curl -u me:{WORD} https://example.com", WORD),
    (f'curl -H "Authorization: Bearer {WORD}" https://example.com', WORD),
    (f"curl -H 'Authorization: Basic {WORD}=='", WORD),
    (f"curl -H 'x-api-key: {WORD}'", WORD),
    (f"""curl -d '{{"password": "{WORD}"}}'""", WORD),
    (f"wget 'https://example.com/a?sv=1&sig={MIXED}'", MIXED),
    (f"pip install -i https://me:{WORD}@example.com/simple x", WORD),
    (f"export https_proxy=me:{WORD}@proxy:3128", WORD),
    (f"export HTTP_PROXY='corp\\me:{WORD}@proxy.example.com'", WORD),
    (f"curl -x me:a/{WORD}@10.0.0.1:3128 https://example.com", WORD),
    (f"curl --proxy-user me:{WORD} https://example.com", WORD),
    (f"pip install -i https://me:ab/{WORD}+c@example.com/simple x", WORD),
    (f"pip install -i https://me:p@{WORD}@example.com/simple x", WORD),
    (f"pip install -i https://me:12/{WORD}@example.com/simple x", WORD),
    (f"pip install -i https://me:a,b/{WORD}@example.com/simple x", WORD),
    (f"pip install -i https://me@example.com:{WORD}@example.com/simple x", WORD),
    (f"export https_proxy=me@example.com:a,{WORD}@proxy:3128", WORD),
    (f"export https_proxy=http://me:12/{WORD}@proxy", WORD),
    ("curl https://hooks.zapier.com/hooks/catch/123456/ab1cd2e/", "ab1cd2e"),
    (f"curl https://maker.ifttt.com/trigger/done/with/key/{WORD}", WORD),
    (f"git clone https://{HEX}@example.com/me/repo", HEX),
    (f"export NOTIFY_WEBHOOK=https://example.com/{WORD}", WORD),
    *(
        (f"curl -d done https://{url}{MIXED}", MIXED)
        for url in (
            "hooks.slack.com/services/T01/B02/",
            "hooks.slack.com/triggers/T01/123/",
            "discordapp.com/api/webhooks/123/",
            "team.webhook.office.com/webhookb2/a@b/IncomingWebhook/",
            "chat.example.com/hooks/",
            "open.feishu.cn/open-apis/bot/v2/hook/",
            "api.telegram.org/bot123456:",
        )
    ),
    (f"curl hooks.slack.com/services/T01/B02/{MIXED}", MIXED),
    ("curl https://hc-ping.com/0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d0a1b", "0a1b2c3d"),
    (f"aws configure set aws_secret_access_key /{MIXED}abcdefg", MIXED),
    (f"echo 'machine example.com login me password {WORD}' > ~/.netrc", WORD),
    (f"""python -c 'import wandb; wandb.login(key="{HEX}")'""", HEX),
    (f"""python -c 'os.environ["OPENAI_API_KEY"] = "{WORD}"'""", WORD),
    (f"export wandb_api_key={WORD}", WORD),
    (f"PGPASSWORD={WORD} psql", WORD),
    (f'export HF_TOKEN="${{HF_TOKEN:-{WORD}}}"', WORD),
    (f"K={WORD}; wandb login $K", WORD),
    (f"srun --export=ALL,DB_PASS={WORD},A=1 x", WORD),
    *((f"echo {prefix}{MIXED}ab", MIXED) for prefix in ("hf_", "ghp_", "github_pat_", "glpat-", "xoxb-", "wandb_v1_")),
    *((f"echo sk-{prefix}{MIXED}", MIXED) for prefix in ("", "proj-", "ant-api03-")),
    ("echo AKIA" + MIXED[:16].upper(), MIXED[:16].upper()),
    (f"echo eyJ{MIXED}.eyJ{MIXED}.{MIXED}", MIXED),
    (f"echo '-----BEGIN OPENSSH {'PRIVATE'} KEY-----\n{MIXED}\n'", MIXED),
]
HARMLESS_LINES = [
    "cd runs/sk-legal-assistant-v2 && ls sk-Llama31-8B-Instruct-20260101 task-0a1b2c3d0a1b2c3d0a1b2c3d",
    "cd sk-proj-legal-assistant-for-slovak-courts hf_cache_of_the_legal_assistant_for_courts",
    'wandb login "$WANDB_API_KEY" && wandb login --relogin ${KEY} && wandb login $(cat ~/.wandb)',
    "wandb login && wandb login --verify # uses the variable",
    "hf auth login --token `cat ~/.token` --add-to-git-credential",
    'echo "$NGC_KEY" | docker login -u me --password-stdin && docker login -u me -p "$PASSWORD"',
    'curl -H "Authorization: Bearer $TOKEN" -u me:$PASS https://me:${PASS}@example.com',
    """python -c 'login(token=os.environ["HF_TOKEN"])'""",
    'export HF_TOKEN="${HF_TOKEN:?}" SSH_KEY=~/.ssh/id GOOGLE_APPLICATION_CREDENTIALS=keys/sa.json HF_TOKEN_PATH=t',
    "export NCCL_IB_PKEY=0x7fff TOKENIZERS_PARALLELISM=false TEXT_KEY=sentence1 HF_HUB_DISABLE_IMPLICIT_TOKEN=1",
    "sbatch --signal=B:USR1@300 --mail-user=me@example.com; scp me@host:a@b:22 .; export https_proxy=proxy:3128",
    "pip install git+https://example.com:8443/me/repo.git@main git+ssh://git@example.com:22/me/repo@v1",
    "export https_proxy=me:$PASS@proxy:3128 SLACK_WEBHOOK=$(cat ~/.hook); curl https://example.com/hooks/$HOOK",
    f"curl https://example.com/docs/webhooks/setup https://raw.githubusercontent.com/me/hooks/{HEX}/a.sh",
    "pip install git+https://server:8443/me/repo@v1.2; export https_proxy=http://proxy:3128 no_proxy=a:80,b",
    "export https_proxy=http://me:$PASS@proxy.example.com:3128; curl https://hooks.slack.com/services/$HOOK",
    "ssh login -p 2222 true; srun -p login-nodes true; mkdir -p login",
    f"apptainer pull docker://ubuntu:24.04@sha256:{HEX}; git checkout {HEX}",
    "prepare --eos_token '<|im_end|>' --text-key content --tokenizer gpt2 --max-tokens 40960 --token-file token",
    "Invalid token: expected a number. Use `wandb login --relogin` to force it, or pass --token to the command.",
]
SECRET_SECTIONS = [
    {"train": {"wandb_key": HEX}},
    {"train": {"wandb_key": HEX}, "script": "a.py"},
    *({"train": {name: WORD}, "script": "a.py"} for name in ("wandb-api-key", "apiKey", "db_password", "slack_token")),
    {"train": {"tracker_key": HEX}, "script": "a.py"},
    {"train": {"password": 20261224}, "script": "a.py"},
    {"train": {"logging": {"wandb": {"key": WORD}}}, "script": "a.py"},
    {"train": {"api_keys": [WORD]}, "script": "a.py"},
    {"train": {"judge": {"headers": {"Authorization": f"Bearer {WORD}"}}}, "script": "a.py"},
    {"train": {"judge_args": ["--model", "m", "--api-key", WORD]}, "script": "a.py"},
    {"train": {"model_init_kwargs": json.dumps({"token": WORD})}, "script": "a.py"},
    {"train": {"tokens": {f"hf_{MIXED}": "mine"}}, "script": "a.py"},
    {"env": {"https_proxy": f"me:{WORD}@proxy"}},
    {"env": {"MY_SERVER": f"me:{WORD}@proxy:3128"}},
    {"train": {"webhook_url": f"https://example.com/{WORD}"}, "script": "a.py"},
    {"deepspeed": {"comet": {"api_key": WORD}}},
    {"slurm": {"srun": ["env", "tool", "--password", WORD]}},
    {"slurm": {"setup": [f"K={WORD}", "wandb login $K"]}},
    {"env": {"K": WORD}, "slurm": {"setup": "wandb login $K"}},
]
HARMLESS_OPTIONS = {
    "output_dir": "runs/sk-legal-assistant-v2",
    "hub_model_id": "me/sk-legal-assistant-v2-merged",
    "model_revision": HEX,
    "cache_key": HEX,
    "text_key": "text",
    "chosen_key": "response_1_final",
    "eos_token": "endoftext",
    "reasoning_token": "<|reason|>",
    "answer_token": "Answer:",
    "label_token": 151655,
    "additional_special_tokens": ["<a>", "<b>"],
    "use_auth_token": True,
    "hub_token": "$HF_TOKEN",
    "credentials": "~/keys/service.json",
    "first_pass": "forward_only",
}


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("line", "secret"), SECRET_LINES)
def test_a_secret_in_a_line_of_shell_is_refused_and_redacted(line, secret):
    with pytest.raises(UsageError, match="secret-in-job") as refusal:
        job_from({"slurm": {"setup": [line]}}, trains=False)
    assert secret not in str(refusal.value) + redact(line)
    assert redact(redact(line)) == redact(line)


@pytest.mark.parametrize("line", HARMLESS_LINES)
def test_a_line_that_only_looks_secret_is_kept(line):
    assert redact(line) == line
    assert job_from({"slurm": {"setup": [line]}}, trains=False).slurm["setup"] == [line]


@pytest.mark.parametrize("sections", SECRET_SECTIONS)
def test_a_job_with_a_secret_generates_nothing(sections):
    Path("job.json").write_text(json.dumps({"cluster": {"nodes": 2, "procs_per_node": 1}, **sections}))
    result = run("generate", "job.json", "--out", "out")
    assert (result.exit_code, Path("out").exists()) == (2, False)
    assert "secret-in-job" in result.output
    assert not any(secret in result.output for secret in (HEX, MIXED, WORD))


def test_options_that_only_look_secret_arrive():
    assert job_from({"script": "a.py", "train": HARMLESS_OPTIONS}).train == HARMLESS_OPTIONS


@pytest.mark.parametrize("value", ["$HF_TOKEN", "<your token>"])
def test_text_that_nothing_would_expand_does_not_replace_the_real_token(value):
    with pytest.raises(UsageError, match="expands no variables"):
        job_from({"env": {"HF_TOKEN": value}}, trains=False)


@pytest.mark.parametrize(
    ("prefix", "alphabet", "length"),
    [
        ("sk-", string.ascii_letters + string.digits, 48),
        ("sk-", "0123456789abcdef", 32),
        ("sk-proj-", string.ascii_letters + string.digits + "-_", 156),
        ("tracker_key=", string.ascii_letters + string.digits, 25),
    ],
)
def test_random_keys_are_recognised(prefix, alphabet, length):
    seeded = random.Random(0)
    keys = ["".join(seeded.choices(alphabet, k=length)) for _ in range(200)]
    assert [key for key in keys if key in redact(prefix + key)] == []


def test_import_copies_no_secret_and_keeps_references():
    lines = [f"#SBATCH --export=ALL,HF_TOKEN={WORD}", *(line for line, _ in SECRET_LINES)]
    lines += [f"export MINE={HEX}", 'export NGC_API_KEY="$(cat ~/.ngc)"', f"source env.sh --token {WORD}"]
    lines += ['export OPENAI_API_KEY=""']
    lines += [f"srun --export=API_KEY={WORD} torchrun a.py --wandb_key $MINE --output_dir runs/sk-legal-assistant-v2"]
    Path("a.sbatch").write_text("\n".join(["#!/bin/bash", *lines, ""]))
    printed = run("init", "--from", "a.sbatch").output + run("check", "a.sbatch").output
    job = Path("job.yaml").read_text()
    assert [secret for secret in (HEX, MIXED, WORD) if secret in job + printed] == []
    assert "output_dir: runs/sk-legal-assistant-v2" in job and "cat ~/.ngc" in job
    assert "OPENAI_API_KEY:" not in job


def test_check_redacts_what_it_quotes():
    Path("a.yaml").write_text(f"distributed_type: DEEPSPEED\nmixed_precision: hf_{MIXED}\n")
    assert "mixed_precision is '***'" in run("check", "a.yaml").output
