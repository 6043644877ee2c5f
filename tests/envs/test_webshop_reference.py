"""The real 1,000 products, against the outputs of AgentGym's WebShop and of Lucene."""

import json
import re

import gymnasium
import pytest

from doomcut.envs import WebShopSuite
from doomcut.envs.webshop.catalogue import open_catalogue
from support import outside_data

PRICE_CLAUSE = re.compile(r", and price lower than \d+\.00 dollars")


def lines(name):
    return outside_data(f"webshop_reference/{name}").read_text(encoding="utf-8").rstrip("\n").split("\n")


@pytest.fixture(scope="module")
def catalogue():
    return open_catalogue(outside_data("webshop"))


def test_every_goal(catalogue):
    expected = [(task, asin, json.loads(text)) for task, asin, text in map(tabs, lines("goals.tsv")[1:])]
    goals = [catalogue.goal("synthetic", number) for number in range(catalogue.goal_count("synthetic"))]
    assert [(f"webshop_{n}", goal.product.asin, goal.wish) for n, goal in enumerate(goals)] == expected
    assert len(goals) == 6910
    assert all(goal.product.price < goal.price_cap for goal in goals)
    assert len(WebShopSuite(data_dir=catalogue.folder, attainable_only=True).task_names()) == 6910 - 458
    assert catalogue.goal_count("human") == 13


def test_every_episode(catalogue):
    env = gymnasium.make("doomcut.envs:WebShop-v0", data_dir=catalogue.folder)
    episodes = list(map(json.loads, lines("episodes.jsonl")))
    assert len(episodes) == 167
    for episode in episodes:
        first, _ = env.reset(options={"task": episode["task"]})
        pages, rewards, ends, *_ = zip(*map(env.step, episode["actions"]), strict=True)
        shown = [PRICE_CLAUSE.sub("", page) for page in (first, *pages[:-1])]
        assert shown == [episode["first"], *episode["observations"]]
        assert ends[-1]
        assert sum(rewards) == pytest.approx(episode["reward"], abs=1e-6)


def test_every_search(catalogue):
    queries = list(map(tabs, lines("lucene_top50.tsv")))
    assert len(queries) == 940
    for query, hits in queries:
        found = [catalogue.asins[row].decode() for row in catalogue.search(query)]
        expected = [hit.partition(":")[0] for hit in hits.split()]
        assert (found[:10], len(found)) == (expected[:10], len(expected)), query


def tabs(line):
    return line.split("\t")
