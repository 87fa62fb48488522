"""Credentials in logs are masked, and code is left alone. Every key here is made up."""

import json
import random
import time

import pytest
from helpers import TOY_ENVS, lines, user
from scripts import SCRIPTS

import deloop
from common.logs import Masker, read_logs
from common.logs.credentials import masked_text
from common.model import load_chat

BODY = (
    "Made4Up7" * 5
)  # Prefixes are added at run time, so that no scanner takes this file for a leak.
PREFIXES = """
    sk- sk-proj- sk-ant-api03- sk-or-v1- gsk_ xai- hf_ ghp_ gho_ github_pat_ glpat- AIza ya29. npm_
    pypi-Ag sk_live_ xoxb-1- nvapi-
""".split()
PEM = "-----{} RSA PRIVATE KEY-----"
LEAKS = [  # a text, and the secret that stands at its {}
    *(("Invalid: {}.", prefix + BODY) for prefix in PREFIXES),
    ("first line\n{}", "ghp_" + BODY),
    ("id {}", "AKIA" + "MADEUP23" * 2),
    ("session {}", f"eyJ{BODY}.eyJ{BODY}.{BODY}"),
    (f"{PEM.format('BEGIN')}\n{BODY}\n{BODY}\n{{}}\n{PEM.format('END')}", "Last+line=="),
    (f"  1→{PEM.format('BEGIN')}\n  2→{BODY}\n  3→{{}}\n[cut off]", BODY[::-1]),
    ("DATABASE_URL=postgres://ann:{}@db.example/shop", "plum@tree"),
    ("redis://:{}@cache.example:6379", "plumtree"),
    ("GET /v1?top=3&access_token={}&page=2", "9f8e7d6c5b"),
    ("AWS_SECRET_ACCESS_KEY={}\nDEBUG=1", "MadeUpLettersOnly/andNoDigit"),
    ("aws_secret_access_key = {}", "/" + BODY[1:]),
    ("export DB_PASSWORD='{}'", "plum tree pie"),
    ("PGPASSWORD={} psql", "plumtree"),
    ("DB_PASSWORD={}\n", "plum_tree"),
    ("DB_PASSWORD={}\n", "p(l;u,m)#4"),
    ("DB_PASSWORD={}\n", "MySecretPassword"),
    ("db:\n  password: {}\n  port: 5432", "plumtree"),
    ("host=db password={} user=ann", "plumtree"),
    ("password: {}", "plumtree"),
    ("\x1b[31m{}", "ghp_" + BODY),
    ('{{"user": "ann", "clientSecret": "{}"}}', "plum-tree"),
    ('connect(user="ann", password="{}")', "plum$tree!"),
    ('api_key: str = "{}"', "plum4tree"),
    ("os.environ['WANDB_API_KEY'] = '{}'", "0a1b2c3d" * 5),
    ("{{'token': '{}'}}", "0a1b2c3d" * 4),
    ("token = {}", "a1b2c3d4" * 4),
    ("<password>{}</password>", "plum4tree"),
    ("tool login --password {} --verbose", "plumtree"),
    ('curl -H "Authorization: Bearer {}" a.example', "plum4tree"),
    ('curl -H "Authorization: Basic {}" a.example', "YW5uOnBsdW0="),
    ("curl -s -u ann:{} a.example", "plumtree"),
    ("mysql -u root -p{} shop", "plumtree"),
    ("machine a.example login ann password {}", "plum4tree"),
    ("My password is {}", "plum4tree"),
    ("Server=db;AccountKey={};Port=1", BODY + "+/ab=="),
]
HARMLESS = """
    connect(user=user, password=password)
    self.password = pw
    password: str
    password: Optional[str] = None
    password = getpass()
    api_key = os.environ["OPENAI_API_KEY"]
    api_key=args.key2
    API_KEY=$OPENAI_API_KEY
    API_KEY=${{ secrets.API_KEY }}
    API_KEY=<your key>
    PASSWORD_FILE=/run/secrets/db
    PWD=/home/ann/shop2024backup
    if password == expected:
    "password": "The password of the user."
    {"password": {"type": "string"}, "secret": null}
    max_tokens=4096
    eos_token = "<|im_end|>"
    sorted(rows, key=itemgetter(0))
    {"key": "color", "token": "hello"}
    The password is incorrect.
    postgres://ann:${PASSWORD}@db.example
    http://localhost:8000/users/ann@example.com
    pip install scikit-learn sk-learn-is-not-the-name-of-it
    task-0a1b2c3d0a1b2c3d0a1b2c3d
    commit 0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d0a1b2c3d
    hf_hub_download(repo)
    test_login passed: 12
""".strip().split("\n")


@pytest.mark.parametrize(("text", "secret"), LEAKS)
def test_a_credential_is_masked_also_inside_json(text, secret):
    plain = masked_text(text := text.format(secret))
    assert secret[:4] not in plain and secret[-4:] not in plain and "[redacted-1]" in plain
    assert masked_text(plain) == plain
    once = json.dumps({"output": text}, ensure_ascii=False)
    assert json.loads(masked_text(once))["output"] == plain
    assert secret not in json.loads(masked_text(json.dumps(once)))


@pytest.mark.parametrize("line", HARMLESS)
def test_code_and_prose_stay(line):
    assert masked_text(line) == line and masked_text(json.dumps(line)) == json.dumps(line)


def test_any_json_stays_valid():
    rng = random.Random(0)
    pieces = [*"\"'\\\n=:, {}@é", "password", "--token", "://", "plum4tree", BODY, "curl -u a:"]
    pieces += ['password="', "password=", PEM.format("BEGIN"), PEM.format("END")]
    masked = 0
    for _ in range(3000):
        a, b, c = ("".join(rng.choices(pieces, k=rng.randint(1, 7))) for _ in range(3))
        text = masked_text(json.dumps({a: b, "more": [c, 1], "password": rng.choice([c, 12345])}))
        masked += "redacted" in text
        assert json.loads(text)
    assert masked > 1000


def test_a_known_credential_is_masked_where_nothing_else_gives_it_away():
    texts = ["I will try plum4tree.", "PASSWORD=plum4tree", "PASSWORD=postgres", "start postgres"]
    masker = Masker()
    assert [*masker.masked(texts).values()] == [
        *("I will try [redacted-1].", "PASSWORD=[redacted-1]"),
        *("PASSWORD=[redacted-2]", "start postgres"),
    ]
    assert len(masker.found) == 2


@pytest.mark.parametrize(
    "piece", ["key", "password=", "sk-", "://a:", "curl ", "\\", "eyJ-", "pass\\"]
)
def test_a_long_text_takes_linear_time(piece):
    began = time.process_time()
    masked_text(piece * (100_000 // len(piece)))
    assert time.process_time() - began < 2


@pytest.mark.parametrize("folder", ["swe-agent", "mini-swe-agent", "tau-bench"])
def test_real_logs_with_no_credential_lose_nothing(logs_data, folder):
    masker = Masker()
    for log in read_logs([str(logs_data / folder)]):
        masker.mask(log)
    assert masker.found == set()


KEY, OTHER = f"sk-proj-{BODY}", f"sk-proj-{BODY[::-1]}"
DOTENV = f"OPENAI_API_KEY={KEY}\nDATABASE_URL=postgres://ann:Made4Up7pw@db.example/shop"


def run_of(number, calls):
    messages = [user(f"Why does login {number} fail with Made4Up7pw?")]
    for command, result in calls:
        call = {"function": {"name": "shell", "arguments": {"command": command}}}
        messages += [{"role": "assistant", "tool_calls": [call]}]
        messages += [{"role": "tool", "content": result}]
    return {"messages": messages}


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def leaks(folder, capsys):
    printed = "".join(capsys.readouterr())
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files and "Made4Up7" not in printed
    return [path.name for path in files if b"Made4Up7" in path.read_bytes()], printed


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "out" / "cache"))
    return tmp_path / "out"


@pytest.mark.parametrize("more", ["--mine-only", "--model tiny --no-compile --updates 1"])
def test_nothing_that_a_run_on_logs_shows_or_stores_has_one(tmp_path, out, capsys, more):
    calls = [("cat .env", DOTENV)] * 2 + [(f"curl -H 'Authorization: Bearer {KEY}'", "401")]
    shell = [user("Go")]  # The tool of a call in text is its first word.
    for command in [f"API_KEY={KEY} make"] * 2 + ["ls"]:
        shell += [{"role": "assistant", "content": f"Action: {command}"}, user("Done")]
    unknown = [user("Go"), {"role": "assistant", "content": f"login('{KEY}{BODY}')"}, user("Ok")]
    (logs := tmp_path / "logs").mkdir()
    save(logs / "a.jsonl", [*(run_of(n, calls) for n in range(4)), shell, unknown])
    save(logs / "keys.jsonl", [KEY, KEY])
    deloop.main(["--logs", str(logs), *more.split(), "--out", str(out / "run")])
    files, printed = leaks(out, capsys)
    assert files == [] and "Credentials that were masked: 2" in printed
    assert len(lines(out / "run" / "pairs.jsonl")) == 5


def test_nor_does_a_run_on_pairs_or_its_error(tmp_path, out, capsys):
    replies = {"chosen": f"use {KEY}", "rejected": "wait"}
    row = {side: [{"role": "assistant", "content": text}] for side, text in replies.items()}
    rows = [row | {"prompt": [user(f"{n}: {DOTENV}")]} for n in range(4)]
    flags = [*"--env none --model tiny --no-compile --updates 1 --out".split(), str(out / "run")]
    with pytest.raises(SystemExit, match="2"):
        deloop.main([*flags, "--pairs", save(tmp_path / "bad", [row | {"prompt": KEY}])])
    deloop.main([*flags, "--pairs", save(tmp_path / "pairs", rows)])
    files, printed = leaks(out, capsys)
    assert files == [] and "Masked 2 credentials" in printed


def test_nor_does_a_warm_start_on_demos(tmp_path, out, capsys):
    chat = [user(f"Say 100. {DOTENV}"), {"role": "assistant", "content": f"say 100\n{KEY}"}]
    flags = [*SCRIPTS["cope"].flags, "--env", f"{TOY_ENVS}:Parrot", "--model", "tiny"]
    flags += ["--warm-start", "2", "--eval-only", "--demos", save(tmp_path / "demos", [chat] * 4)]
    SCRIPTS["cope"].module.main([*flags, "--out", str(out / "run")])
    files, printed = leaks(out, capsys)
    assert files == [] and "Masked 2 credentials" in printed
    start = json.loads((out / "run" / "checkpoint" / "state.json").read_text())["start"]
    assert len(load_chat(start).encode(" redacted")) == 1  # It has learned the masked text.


def test_calls_that_differ_only_in_a_credential_are_no_loop_and_make_a_pair(tmp_path):
    calls = [(f"login {key}", "401") for key in (KEY, KEY, OTHER)]
    survey = deloop.Survey()
    (pair,) = survey.pairs_of(read_logs([save(tmp_path / "log", [run_of(0, calls)])]))
    assert survey.counts["loop_steps"] == 1
    assert "login [redacted-1]" in pair.rejected and "login [redacted-2]" in pair.chosen
