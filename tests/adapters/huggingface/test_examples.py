"""The examples, cut down, on their real models and data."""

import pytest

from bench.huggingface.examples import example
from bench.huggingface.memory import footprint
from bench.huggingface.resume import killed_and_resumed

ROWS = {"federated", "mean site alone", "pooled", "untrained"}


def flags(data, **sizes):
    named = [f"--{name.replace('_', '-')}={value}" for name, value in sizes.items()]
    return [f"--data={data}", *named]


def test_banking_federated_beats_the_mean_site(data_dir, capsys):
    sizes = {"sites": 2, "alpha": 0.01, "rounds": 2, "steps": 4, "test_rows": 77}
    table, _ = example("banking_lora").main(flags(data_dir / "banking77", workers=0, **sizes))
    assert set(table) == ROWS | {"client-0 alone", "client-1 alone"}
    assert table["federated"]["loss"] < table["mean site alone"]["loss"]
    assert table["federated"]["accuracy"] > table["untrained"]["accuracy"]
    assert f"{table['pooled']['accuracy']:.4f}" in capsys.readouterr().out


def test_banking_killed_and_resumed_ends_the_same_from_a_small_checkpoint(data_dir, tmp_path):
    sizes = {"sites": 2, "rounds": 3, "steps": 1, "batch_size": 4, "test_rows": 8}
    found = killed_and_resumed(tmp_path, *flags(data_dir / "banking77", workers=1, **sizes))
    assert found.resumed == found.whole
    assert found.trainable / 2 < found.checkpoint < 2 * found.trainable


def test_rag_trains_a_retriever_and_a_generator(data_dir):
    sizes = {"sites": 1, "site_articles": 1, "test_articles": 1, "rounds": 1, "steps": 2}
    sizes |= {"batch_size": 4, "test_answers": 2, "generator_steps": 1, "generator_batch_size": 2}
    retrieval, generation = example("xquad_rag").main(flags(data_dir / "xquad", workers=0, **sizes))
    assert set(retrieval) == set(generation) == ROWS | {"site-0 alone"}
    assert retrieval["federated"]["recall@1"] > 0.3
    for table in (retrieval, generation):
        assert table["federated"]["loss"] != pytest.approx(table["untrained"]["loss"])


def test_shakespeare_lowers_perplexity(data_dir):
    sizes = {"sites": 1, "rounds": 2, "steps": 1, "batch_size": 1, "length": 24, "test_rows": 1}
    main = example("shakespeare_lora").main
    table, result = main(flags(data_dir / "shakespeare", workers=0, **sizes))
    assert set(table) == ROWS | {"GLOUCESTER alone"}
    assert table["federated"]["perplexity"] < table["untrained"]["perplexity"] < 1000
    assert all(".lora_" in name for name in result.weights)


def test_two_workers_hold_one_base(data_dir):
    found = footprint(data_dir / "shakespeare", workers=2)
    assert 0.9 * found.base < found.weights < 1.25 * found.base
