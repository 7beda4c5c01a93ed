"""Evaluating, fitting and predicting with all-MiniLM-L6-v2: fewshot and its peers."""

import tempfile
import time
from pathlib import Path

import numpy as np

from tests.benchmarks.rows import read_rows

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
UNCACHED_EPISODES = 100  # of the 1,000. Each costs the same, so the peer's time is scaled up.


def _prepare_evaluation(dataset):
    from fewshot.config.loading import resolve_config
    from fewshot.data.dataset import Dataset
    from fewshot.evaluation.episodic import build_evaluation_sampler
    from fewshot.storage import parse_uri
    from fewshot.training.planning import build_initial_model

    staged, config = Dataset(parse_uri(dataset)), resolve_config({})
    return build_initial_model(config, staged), build_evaluation_sampler(staged, config, "test")


def evaluate_cached(dataset):
    from fewshot.evaluation.episodic import evaluate_model

    model, sampler = _prepare_evaluation(dataset)
    return lambda _: evaluate_model(model, sampler, 1000)


def evaluate_uncached(dataset):
    """Uses the same encoder, so that the ratio isolates the gain from encoding each text once."""
    import torch

    from fewshot.training.inputs import EpisodeEncoder

    model, sampler = _prepare_evaluation(dataset)
    inputs = EpisodeEncoder(model.method.eval(), sampler.dataset)

    @torch.no_grad()
    def run_round(_):
        start_time = time.perf_counter()
        for index in range(UNCACHED_EPISODES):
            (episode,) = inputs.encode_for_training(sampler.sample_episodes([index]))
            model.method.score(model.method.build_class_state(episode.support_set), episode.queries)
        return {"seconds": (time.perf_counter() - start_time) * 1000 / UNCACHED_EPISODES}

    return run_round


def _time_fit(fit, examples, test):
    def run_round(_):
        start_time = time.perf_counter()
        predict = fit(*read_rows(examples))
        seconds, (texts, labels) = time.perf_counter() - start_time, read_rows(test)
        return {"seconds": seconds, "accuracy": float(np.mean(np.array(predict(texts)) == labels))}

    return run_round


def fit(examples, test):
    from fewshot import Classifier

    return _time_fit(lambda texts, labels: Classifier.load(ENCODER).fit(texts, labels).predict, examples, test)


def fit_setfit(examples, test):
    """With the 20 pairs per example of its paper, and not its default of all pairs, which takes ten times the steps."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    def fit(texts, labels):
        model = SetFitModel.from_pretrained(ENCODER)
        with tempfile.TemporaryDirectory() as temporary_directory:
            quiet_options = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
            arguments = TrainingArguments(temporary_directory, batch_size=16, num_iterations=20, **quiet_options)
            Trainer(model, arguments, Dataset.from_dict({"text": texts, "label": labels})).train()
        return model.predict

    return _time_fit(fit, examples, test)


def _time_prediction(predict, test, count):
    texts, labels = read_rows(test)
    order = np.random.default_rng(0).permutation(len(texts))[: count if count > 1 else 200]
    texts, labels = [texts[row] for row in order], [labels[row] for row in order]

    def run_round(_):
        start_time = time.perf_counter()
        predictions = np.concatenate([predict(texts[start : start + count]) for start in range(0, len(texts), count)])
        seconds = (time.perf_counter() - start_time) / -(-len(texts) // count)
        return {"seconds": seconds, "accuracy": float(np.mean(predictions == labels))}

    return run_round


def predict(examples, test, count, precision="fp32"):
    from fewshot import Classifier

    with tempfile.TemporaryDirectory() as temporary_directory:
        Classifier.load(ENCODER).fit(*read_rows(examples), steps=0).save(temporary_directory)
        return _time_prediction(Classifier.load(temporary_directory, precision=precision).predict, test, count)


def predict_int8(**arguments):
    return predict(**arguments, precision="int8")


def predict_torch(examples, test, count, **options):
    from huggingface_hub import hf_hub_download
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression

    # By path, since by name the ONNX back end cannot start offline.
    model = SentenceTransformer(str(Path(hf_hub_download(ENCODER, "modules.json")).parent), **options)
    model.max_seq_length = 128
    texts, labels = read_rows(examples)
    head = LogisticRegression(alpha=1 / 30, max_iter=1000).fit(model.encode(texts), labels)
    weights = head.coef_.T.astype(np.float32)

    def predict(texts):  # scikit-learn's own call would add its checks to the peer's time
        return head.classes_[(model.encode(texts) @ weights + head.intercept_).argmax(1)]

    return _time_prediction(predict, test, count)


def predict_onnx(**arguments):
    import onnxruntime
    import torch

    session = onnxruntime.SessionOptions()
    session.intra_op_num_threads = torch.get_num_threads()
    return predict_torch(**arguments, backend="onnx", model_kwargs={"session_options": session})
