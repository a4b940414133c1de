from transformers import Trainer

from tests.adapters.huggingface import tiny


def test_a_plain_function_is_treated_as_a_marked_one(tmp_path, monkeypatch):
    def train(model, dataset):
        return Trainer(model, tiny.arguments(), train_dataset=dataset).train().training_loss

    monkeypatch.chdir(tmp_path)
    plain, marked = (tiny.run(tiny.llama(), each, sites=1) for each in (train, tiny.with_trainer))
    assert (plain.weights_sha256, plain.metrics) == (marked.weights_sha256, marked.metrics)
    assert not [*tmp_path.iterdir()]
