"""WebShop on an invented catalogue. test_webshop_reference.py holds it to the original."""

import gc
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from doomcut.envs import WebShopSuite, check_suite
from doomcut.envs.webshop.catalogue import open_catalogue, prepare
from doomcut.rollout import load_config
from doomcut.rollout.agent.tasks import draw_episodes
from support.shop import ITEMS, write_shop


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return write_shop(tmp_path_factory.mktemp("shop"))


def start(shop, words, goals="synthetic"):
    catalogue = open_catalogue(shop)
    [number] = [n for n in range(catalogue.goal_count(goals)) if words in catalogue.goal(goals, n).wish]
    env = gymnasium.make("doomcut.envs:WebShop-v0", data_dir=shop, goals=goals)
    return env, env.reset(options={"task": f"webshop_{number}"})[0]


def play(env, *actions):
    return [env.step(action) for action in actions][-1]


RUST_9 = "color: rust, and size: 9"
OPEN_BOOTS = "search[hiking]", "click[B0BOOTS]"


def test_it_is_a_gymnasium_environment(shop):
    check_env(gymnasium.make("doomcut.envs:WebShop-v0", data_dir=shop).unwrapped)
    assert check_suite(WebShopSuite(data_dir=shop), needs_actions=True) == []


def test_the_pages_and_what_they_offer(shop):
    env, first = start(shop, RUST_9)
    wish = f"Find me hiking boots with waterproof, rubber sole with {RUST_9}"  # too dear for a price clause
    assert first == f"WebShop [SEP] Instruction: [SEP] {wish} [SEP] Search"
    page, *_, info = play(env, *OPEN_BOOTS)
    assert page.split(" [SEP] ")[2:] == [
        *("Back to Search", "< Prev", "size", "8", "9", "color", "moss | grey", "rust", "Tarn hiking boots"),
        *("Price: $1040.0 to $1060.5", "Rating: N.A.", "Description", "Features", "Reviews", "Buy Now"),
    ]
    assert {"click[moss | grey]", "click[buy now]"} <= set(info["actions"])
    assert env.step("click[description]")[0].endswith("< Prev [SEP] Waterproof leather for café walks.")
    assert env.step("click[Back to Search]")[::4] == (
        first,
        {"rejected": False, "actions": ["search[<any text>]"]},
    )


def test_results_come_ten_to_a_page_with_ties_by_asin(shop):
    env, _ = start(shop, "kettles")
    assert env.step("search[The MUGS]")[4]["actions"][2:] == [f"click[b0mug{n:02d}]" for n in range(10)]
    assert (
        "Page 2 (Total results: 12) [SEP] < Prev [SEP] Next > [SEP] B0MUG10" in env.step("click[next >]")[0]
    )
    assert "Page 2" in play(env, "click[b0mug11]", "click[< prev]")[0]
    assert env.step("click[next >]")[0].endswith("Page 3 (Total results: 12) [SEP] < Prev [SEP] Next >")
    assert "Total results: 0" in env.step("search[repeated]")[0]


@pytest.mark.parametrize(
    "action", ["", "dance", "click[buy now]", "click[]", "search[]", "search[" + "x" * 9999 + "]"]
)
def test_an_invalid_action_changes_nothing(shop, action):
    env, first = start(shop, "kettles")
    page, reward, terminated, _, info = env.step(action)
    assert (page, reward, terminated, info["rejected"]) == (first, 0, False, True)


@pytest.mark.parametrize(
    ("actions", "reward"),
    [
        ((*OPEN_BOOTS, "click[rust]", "click[8]", "click[9]", "click[features]", "click[< prev]"), 1),
        ((*OPEN_BOOTS, "click[rust]"), 4 / 5),
        ((*OPEN_BOOTS, "click[rust]", "click[< prev]", "click[b0boots]"), 3 / 5),
        (("search[puddle]", "click[b0welly]"), 2 / 5),
        (("search[kettle]", "click[b0kettle]"), 0),
    ],
)
def test_the_reward_is_graded_and_the_last_page_hides_it(shop, actions, reward):
    env, _ = start(shop, RUST_9)
    assert play(env, *actions, "click[Buy Now]")[:3] == ("Thank you for shopping with us!", reward, True)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step("search[more]")


def test_human_goals(shop):
    env, first = start(shop, "", goals="human")
    assert "[SEP] rust boots [SEP]" in first
    assert play(env, *OPEN_BOOTS, "click[rust]", "click[buy now]")[1] == 1


def test_new_tasks_draws_each_product_once_a_pass_and_splits_keep_products_whole(shop):
    config = load_config({"model": {"name": "m"}, "env": {"type": "webshop", "data_dir": str(shop)}})
    tasks = [spec.task for spec in draw_episodes(config, range(14 * 30))]
    assert set(Counter(map(config.env.unit_of, tasks)).values()) == {30}
    assert len(set(tasks)) == len(config.env.task_names()) == 17
    train, test = (
        set(map(config.env.unit_of, WebShopSuite(data_dir=shop, split=split).task_names()))
        for split in ("train", "test")
    )
    assert train and test and len(train) + len(test) == 14


def test_the_demonstrations_solve_train_goals(shop):
    suite = WebShopSuite(data_dir=shop, split="train")
    env, plans = suite.make(), dict(suite.demonstrations([]))
    assert plans and set(plans) <= set(suite.task_names())
    for task, actions in plans.items():
        env.reset(options={"task": task})
        assert play(env, *actions)[1] == 1


def test_a_prepared_catalogue_stands_alone_and_is_the_same_however_the_files_were_saved(shop, tmp_path):
    source = write_shop(tmp_path / "from windows", encoding="utf-8-sig", indent=2)
    prepare(source, tmp_path / "made")
    source.rename(tmp_path / "gone")
    moved = (tmp_path / "made").rename(tmp_path / "moved")
    assert WebShopSuite(data_dir=moved).rules() == WebShopSuite(data_dir=shop).rules()
    other = write_shop(tmp_path / "other", items_shuffle_1000=ITEMS[1:])
    assert WebShopSuite(data_dir=other).rules() != WebShopSuite(data_dir=shop).rules()


def test_mistakes_are_named_and_leave_nothing_behind(shop, tmp_path):
    out, source = tmp_path / "out", write_shop(tmp_path / "source")
    for text, message in [
        (json.dumps(ITEMS)[:-200], r"items_shuffle_1000\.json is cut short"),
        ("<html>Quota exceeded</html>", "is not JSON"),
        (json.dumps([ITEMS[0], {"asin": "B0KETTLE"}]), "cannot read product 2: it has no"),
        ("[]", "holds no products"),
    ]:
        (source / "items_shuffle_1000.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            prepare(source, out)
        assert not out.exists()
    with pytest.raises(ValueError, match="is not empty"):
        prepare(shop, source)
    with pytest.raises(ValueError, match=r"lacks WebShop's file items_shuffle\.json"):
        prepare(shop, out, full=True)
    with pytest.raises(ValueError, match="run `doomcut prepare webshop`"):
        open_catalogue(tmp_path / "nowhere")
    with pytest.raises(ValueError, match=r"no task 'webshop_17'.*webshop_0 to webshop_16"):
        WebShopSuite(data_dir=shop).check_tasks(["webshop_17"])


def test_only_playing_needs_the_extra(shop):
    program = (
        "import sys; sys.modules.update(Stemmer=None, ijson=None, thefuzz=None)\n"
        "from doomcut.rollout import load_config\n"
        "load_config('webshop-small').env.make()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stderr.endswith("is not installed; install doomcut with its extra `webshop`\n")


def test_episodes_share_one_catalogue(shop):
    def mappings():
        return Path("/proc/self/maps").read_text().count("products.jsonl")

    suite = WebShopSuite(data_dir=str(shop))
    envs = [suite.make()]
    gc.collect()  # other tests' catalogues must not be unmapped between the two counts
    first = mappings()
    envs += [suite.make() for _ in range(3)]
    assert mappings() == first > 0


def test_a_run_s_conditions_tell_catalogues_apart(shop, tmp_path):
    other = write_shop(tmp_path / "other", items_shuffle_1000=ITEMS[:-1])
    same = write_shop(tmp_path / "same")
    recorded = [WebShopSuite(data_dir=str(folder)).rules()["data"] for folder in (shop, same, other)]
    assert recorded[0] == recorded[1] != recorded[2]
