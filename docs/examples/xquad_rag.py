"""Federated RAG: sites that keep their documents train a retriever, and then a generator.

Each site has its own Wikipedia articles, with questions, and a passage is one sentence. The
generator learns from the passages that the federated retriever finds among the site's own. Both
are tested on articles that no site has.

Data: XQuAD (Artetxe, Ruder and Yogatama, DeepMind, 2019; CC BY-SA 4.0), as xquad.LANGUAGE.json.
"""

import json
import random
import re
from collections import Counter
from statistics import fmean

import torch
from comparison import compare, options, parse
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from fedcore import FLTask, TestResult, TrainResult, federate
from fedcore.strategies import FedAvg
from fedcore_adapters.huggingface import FedLoRA, LearningRateScope

RETRIEVER = "sentence-transformers/all-MiniLM-L6-v2"
GENERATOR = "google/flan-t5-small"
tokenizer = AutoTokenizer.from_pretrained(GENERATOR)


@federate.trainer.huggingface
def train_retriever(
    model: SentenceTransformer, data: Dataset, steps: int, batch_size: int, lr: float
) -> TrainResult:
    args = SentenceTransformerTrainingArguments(
        output_dir="out",
        max_steps=steps,
        per_device_train_batch_size=batch_size,
        learning_rate=lr,
        batch_sampler="no_duplicates",
    )
    pairs = data.select_columns(["question", "passage"])
    loss = MultipleNegativesRankingLoss(model)
    trainer = SentenceTransformerTrainer(model=model, args=args, train_dataset=pairs, loss=loss)
    return TrainResult(loss=trainer.train().training_loss)


@federate.tester.huggingface
def test_retriever(model: SentenceTransformer, data: Dataset) -> TestResult:
    passages, scores = search(model, data)
    right = torch.tensor([passages.index(passage) for passage in data["passage"]])
    loss = torch.nn.functional.cross_entropy(20 * scores, right).item()
    recall = (scores.argmax(1) == right).float().mean().item()
    return TestResult(loss=loss, metrics={"recall@1": recall})


def search(retriever, data):
    """The data's passages, and how well each of them fits each question."""
    passages = sorted(set(data["passage"]))
    queries, keys = retriever.encode(data["question"][:]), retriever.encode(passages)
    return passages, retriever.similarity(queries, keys)


def with_retrieved(retriever, data):
    """The generator's examples: each question with the passage that the retriever puts first."""
    passages, scores = search(retriever, data)
    prompts = [
        f"Question: {question}\nAnswer from this text: {passages[best]}"
        for question, best in zip(data["question"], scores.argmax(1).tolist(), strict=True)
    ]
    return Dataset.from_dict({"prompt": prompts, "answer": data["answer"][:]})


def encode(rows, device):
    settings = {"padding": True, "truncation": True, "max_length": 96, "return_tensors": "pt"}
    inputs = tokenizer(rows["prompt"], **settings).to(device)
    labels = tokenizer(rows["answer"], **settings).input_ids.to(device)
    return inputs, labels.masked_fill(labels == tokenizer.pad_token_id, -100)


@federate.trainer.huggingface
def train_generator(
    model: PeftModel, data: Dataset, steps: int, batch_size: int, lr: float
) -> TrainResult:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr)
    losses = []
    for _ in range(steps):
        inputs, labels = encode(data[torch.randperm(len(data))[:batch_size]], model.device)
        loss = model(**inputs, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return TrainResult(loss=fmean(losses))


@federate.tester.huggingface
@torch.no_grad()
def test_generator(model: PeftModel, data: Dataset) -> TestResult:
    losses, answers = [], []
    for rows in data.iter(16):
        inputs, labels = encode(rows, model.device)
        read = {"encoder_outputs": model.get_encoder()(**inputs), **inputs}
        losses.append(model(**read, labels=labels).loss.item())
        tokens = model.generate(**read, max_new_tokens=12)
        answers += tokenizer.batch_decode(tokens, skip_special_tokens=True)
    return TestResult(loss=fmean(losses), metrics={"f1": fmean(map(f1, answers, data["answer"]))})


def f1(given, right):
    """The overlap of two answers' words."""
    ours, theirs = (Counter(re.findall(r"\w+", text.lower())) for text in (given, right))
    return 2 * (ours & theirs).total() / max(1, ours.total() + theirs.total())


def questions(articles):
    """Each question, with its answer and the sentence in which that starts."""
    rows = []
    for paragraph in (each for article in articles for each in article["paragraphs"]):
        text = paragraph["context"]
        # A full stop after a digit or an initial rarely ends a sentence.
        cuts = [0, *(m.end() for m in re.finditer(r"[^\W\d]{3}\W?[.!?] +", text)), len(text)]
        for item in paragraph["qas"]:
            answer = item["answers"][0]
            start = max(cut for cut in cuts if cut <= answer["answer_start"])
            passage = text[start : cuts[cuts.index(start) + 1]].strip()
            rows.append(
                {"question": item["question"], "passage": passage, "answer": answer["text"]}
            )
    return Dataset.from_list(rows)


def main(argv=None):
    sizes = {"sites": 3, "site_articles": 12, "test_articles": 12, "rounds": 3, "steps": 4}
    sizes |= {"batch_size": 12, "lr": 2e-4, "language": "de", "test_answers": 80}
    sizes |= {"generator_steps": 4, "generator_batch_size": 4, "generator_lr": 3e-3}
    parser = options(__doc__, "xquad", **sizes)
    args = parse(parser, argv)
    path = args.data / f"xquad.{args.language}.json"
    articles = json.loads(path.read_text(encoding="utf-8"))["data"]
    if args.test_articles + args.sites * args.site_articles > len(articles):
        parser.error(f"the sites and the test have only {len(articles)} articles to share")
    random.Random(args.seed).shuffle(articles)
    unseen = questions(articles[: args.test_articles])
    shared = articles[args.test_articles :][: args.sites * args.site_articles]
    sites = {f"site-{n}": questions(shared[n :: args.sites]) for n in range(args.sites)}

    torch.manual_seed(args.seed)
    retriever = SentenceTransformer(RETRIEVER)
    retriever.max_seq_length = 64
    retrieval, result = compare(
        "retriever",
        args,
        task=FLTask.from_trainer_and_tester(train_retriever, test_retriever),
        tester=test_retriever,
        model=retriever,
        sites=sites,
        test_data=unseen,
        strategy=FedAvg() | LearningRateScope("run"),
        steps=args.steps,
        batch_size=args.batch_size,
        lr=args.lr,
    )

    base = AutoModelForSeq2SeqLM.from_pretrained(GENERATOR)
    asked = with_retrieved(result.model, unseen).shuffle(args.seed)
    generation, _ = compare(
        "generator",
        args,
        task=FLTask.from_trainer_and_tester(train_generator, test_generator),
        tester=test_generator,
        model=get_peft_model(base, LoraConfig(task_type="SEQ_2_SEQ_LM", r=8)),
        sites={site: with_retrieved(result.model, rows) for site, rows in sites.items()},
        test_data=asked.select(range(min(args.test_answers, len(asked)))),
        strategy=FedLoRA(args.mode),
        steps=args.generator_steps,
        batch_size=args.generator_batch_size,
        lr=args.generator_lr,
    )
    return retrieval, generation


if __name__ == "__main__":
    main()
