import json
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from doomcut.envs.hosting.guard import MOST_ERROR_CHARACTERS, describe
from doomcut.envs.masking import mask_observation, mask_secrets, mask_settings
from doomcut.rollout import load_config

RANDOM = "Zq7" * 12

# Each `@@` stands for a secret.
PLACES = [
    "429 for url: http://127.0.0.1/search?api_key=@@&q=cats",
    "Max retries exceeded with url: /v1/weather?q=Oslo&appid=@@ (Caused by a timeout)",
    "GET /maps?key=@@",
    "/file?X-Amz-Date=1&amp;X-Amz-Signature=@@",
    "postgres://@@@db.invalid/main",
    "Authorization: Bearer @@",
    "authorization: Token @@ was refused",
    "headers={'X-Api-Key': '@@', 'Accept': 'text/html'}",
    "[(b'x-goog-api-key', b'@@')]",
    "Cookie: @@\nHost: here",
    '{"clientSecret": "@@", "user": "me"}',
    json.dumps({"body": json.dumps({"access_token": "@@", "n": 1})}),
    json.dumps("HOME=/root\nSERP_KEY=@@\nLANG=C"),
    "export DB_PASSWORD='@@'",
    'os.environ["HF_TOKEN"] = "@@"',
    "aws_secret_access_key = @@",
    "password: @@\nport: 5432",
    "Client(api_key=@@, retries=2)",
    "mysql --password @@ --batch",
    "curl -u me:@@ localhost",
    "machine db.invalid\n  login me\n  password @@\n",
    "<password>@@</password>",
    str(subprocess.CalledProcessError(1, ["tool", "--api-key", "@@", "--fast"])),
]


@pytest.mark.parametrize("secret", ["hunter2", "opensesame", RANDOM, "a/B+c9=="])
@pytest.mark.parametrize("place", PLACES)
def test_a_secret_is_known_by_its_place_and_the_rest_stays(place, secret):
    if "://@@" in place:
        secret = f"me:{secret.replace('/', '%2F')}"
    assert mask_secrets(place.replace("@@", secret, 1)) == place.replace("@@", "<hidden>", 1)


@pytest.mark.parametrize(
    "prefix", ["sk-proj-", "sk-ant-", "hf_", "ghp_", "github_pat_", "xoxb-", "AIza", "eyJ"]
)
def test_a_key_is_known_by_its_shape(prefix):
    assert mask_secrets(f"Incorrect: {prefix}{RANDOM}, sorry") == "Incorrect: <hidden>, sorry"
    assert mask_secrets(json.dumps(f"it is\n{prefix}{RANDOM}")) == '"it is\\n<hidden>"'


@pytest.mark.parametrize(
    "place",
    [
        "Incorrect API key provided: @@.",
        "The token '@@' has expired",
        "**API key:** @@",
        "| API_KEY | @@ |",
        'api_key: str = "@@"',
        '"api_keys": ["@@"]',
        "- name: SEARCH_KEY\n  value: @@",
        "aws configure set aws_secret_access_key @@",
        "wandb login @@",
        "/next?to=%2Ffind%3Fapi_key%3D@@",
        "\x1b[01;31m\x1b[KSEARCH_KEY\x1b[m\x1b[K=@@",
    ],
)
def test_a_random_text_after_a_secret_s_name_is_hidden(place):
    assert mask_secrets(place.replace("@@", RANDOM)) == place.replace("@@", "<hidden>")


def test_a_key_in_colour_is_hidden():
    assert mask_secrets(f"\x1b[32msk-{RANDOM}\x1b[0m") == "\x1b[32m<hidden>\x1b[0m"


@pytest.mark.parametrize(
    "text", ["Could not fetch /find?key=@@ today", "Max retries exceeded: /?key=@@", "Error: sent Bearer @@"]
)
def test_a_failure_that_a_tool_returns_loses_its_key(text):
    assert mask_observation(text.replace("@@", RANDOM)) == text.replace("@@", "<hidden>")


def test_a_private_key_is_hidden_even_without_its_end():
    opening = "-----BEGIN RSA PRIVATE KEY-----"
    closing = "-----END RSA PRIVATE KEY-----"
    assert mask_secrets(f"{opening}\n{RANDOM}\n{closing} ok") == f"{opening}<hidden>{closing} ok"
    assert mask_secrets(f"{opening}\n{RANDOM}") == f"{opening}<hidden>"


def test_the_value_of_a_secret_variable_is_hidden_anywhere(monkeypatch, tmp_path):
    monkeypatch.setenv("SEARCH_API_KEY", "plain/words here")
    monkeypatch.setenv("OPENAI_API_KEY", "EMPTY")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path))
    text = f"plain/words here, /v1/plain%2Fwords+here/find, EMPTY, {tmp_path}"
    assert mask_secrets(text) == f"<hidden>, /v1/<hidden>/find, EMPTY, {tmp_path}"


@pytest.mark.parametrize(
    "text",
    [
        "KeyError: 'customer_1234'",
        "sorted(rows, key=len)",
        "SyntaxError: Unexpected token: }",
        "Wrong password: try again",
        "You take the key and open the door. The password is on the table.",
        "max_tokens=100000, eos_token='</s>', token_count: 12, author: Knuth",
        "missing arguments: 'password', 'user'",
        "PWD=/home/someone/a/long/path/to/work",
        "def login(password: str, api_key=None):",
        "https://example.invalid/search?q=cats&page=2",
        "hf_hub_download_to_cache_dir, a risk-adjusted-return-2024 and sk-learn-compatible-model",
        "The key is in /home/user2b/projects/cellar, under the key most_recent_customer_id_2.",
        "Basic information about the bearer instrument.",
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert mask_secrets(text) == text


@given(st.lists(st.sampled_from([*PLACES, RANDOM, "sk-", "=", '"', " ", "\\", "\udc80"])).map("".join))
def test_any_text_can_be_masked(text):
    assert not mask_secrets(f"{text} sk-{RANDOM}").endswith(RANDOM)


@pytest.mark.parametrize(
    "unit",
    ["a", "key=", "key=,", "token: ", "sk-", "eyJ-", "://", "password='", "Bearer a", "--key ", "cookie:"],
)
def test_repetitive_text_does_not_make_it_hang(unit):
    # Work that grew with the square of the length would take many minutes here.
    assert mask_secrets(unit * (300_000 // len(unit)))


def test_an_observation_keeps_what_a_task_may_need(monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", RANDOM)
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    page = "You are postgres. password: hunter2. Go to http://127.0.0.1/reset?token=abc123"
    assert mask_observation(page) == page
    assert mask_observation(f"env says {RANDOM}") == "env says <hidden>"
    assert mask_observation(f"Error. {page}") == f"Error. {page}".replace("abc123", "<hidden>")


def test_settings_lose_their_secrets_and_nothing_else():
    defaults = load_config("quickstart").model_dump(mode="json")
    assert mask_settings(defaults) == defaults
    settings = {"env": {"url": "http://me:pw@127.0.0.1", "kwargs": {"api_keys": ["a"], "max_tokens": 9}}}
    masked = {"url": "http://<hidden>@127.0.0.1", "kwargs": {"api_keys": ["<hidden>"], "max_tokens": 9}}
    assert mask_settings(settings) == {"env": masked}


@pytest.mark.parametrize(
    "settings",
    [
        {"credentials": {"user": "me", "value": "hunter"}},
        {"auth": ["me", "hunter"]},
        {"headers": [["X-Api-Key", "hunter"]]},
        {"command": ["serve", "--token", "hunter", "--fast"]},
        {"env.kwargs.cookies.session": "hunter"},
        {"search_key": "hunter2"},
        {"password": 20240229},
    ],
)
def test_a_secret_setting_is_found_in_any_shape(settings):
    masked = mask_settings(settings)
    assert "hunter" not in str(masked)
    assert "20240229" not in str(masked)
    assert mask_settings(masked) == masked


def test_settings_that_only_sound_secret_are_kept(monkeypatch):
    monkeypatch.setenv("SEARCH_AUTH", "disabled")
    settings = {
        "reward_key": "ground_truth",
        "stop_token": "<|im_end|>",
        "auth": {"type": "basic"},
        "password_attempts": 3,
        "hints": "disabled",
    }
    assert mask_settings(settings) == settings


def test_an_error_is_masked_before_it_is_shortened():
    error = RuntimeError("." * (MOST_ERROR_CHARACTERS - 12) + f"sk-{RANDOM}")
    assert describe(error).endswith(".<hidden>")
