"""Write `version_1.tar.xz` with the released code. Run it from a checkout of c48595a: python generate.py ARCHIVE.

The archive holds one artifact of each kind, and `expected.json` with that commit's outputs for them.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from fewshot import Classifier
from tests import tiny

DATA = "--data dataset --episodes 20"
TRAINING = f"{DATA} --train-ways 4 --lr 1e-3 --max-length 24"
MODEL_FLAGS = {
    "selp": "--encoder encoder --alpha 0.7 --scale 11 --prompts 3 --prompt-length 2 --center-weight learnt",
    "pgca": "--encoder encoder --method pgca --label-words words.json --inner-steps 7 --self-share 0.8",
    "electra": "--encoder electra_source --method proto --distance euclidean",
}
INTERRUPTED_COMMANDS = {
    "run": f"train {TRAINING} --encoder encoder --steps 200 --eval-every 50 --patience 9 --dropout 0.1",
    "sweep": f"tune {TRAINING} --encoder encoder --steps 200 --eval-every 50 --space space.yaml --concurrent 1",
}


def run_command(arguments):
    return subprocess.check_output([sys.executable, "-m", "fewshot", *arguments.split()], text=True)


def read_json(path):
    return json.loads(Path(path).read_text())


def save_encoder(directory, family):
    tokenizer = tiny.tokenizer()
    sizes = {"hidden_size": 8, "embedding_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), max_position_embeddings=32, num_attention_heads=2, **sizes
    )
    config.initializer_range = 0.3
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def interrupt_command(arguments, progress_path):
    process = subprocess.Popen([sys.executable, "-m", "fewshot", *arguments.split()])
    while not (Path(progress_path).exists() and read_json(progress_path)["step"]):
        time.sleep(0.005)
    process.send_signal(signal.SIGTERM)
    process.wait()
    assert not read_json(progress_path)["ended"]


def write_artifacts():
    rows = [json.loads(line) for line in Path(tiny.write_topics(Path("rows.jsonl"))).read_text().splitlines()]
    texts, labels = [row["text"] for row in rows], [row["label"] for row in rows]
    queries = [*texts[5:72:6], " ".join(texts[:12] + texts[60:72] * 9), "zz top", ""]
    save_encoder("bert_source", "bert")
    save_encoder("electra_source", "electra")
    Path("bert_source/1_Pooling").mkdir()
    Path("bert_source/1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    Path("words.json").write_text(json.dumps({labels[0]: ["card", "refund"]}))
    Path("space.yaml").write_text("beta: [2]\n")
    run_command("stage rows.jsonl --out dataset")
    run_command("download bert_source --out encoder")
    vectors = Classifier.load("encoder").fit(texts[:24], labels[:24], steps=0).fitted().encoded.vectors
    expected = {"queries": queries, "encoder": vectors.tolist(), "models": {}, "classifiers": {}, "resumed": {}}

    for name, flags in MODEL_FLAGS.items():
        run_command(f"train {TRAINING} {flags} --steps 6 --eval-every 6 --out temporary_{name}")
        shutil.copytree(f"temporary_{name}/last", f"{name}_model")
        expected["models"][name] = json.loads(run_command(f"evaluate {DATA} --model {name}_model --json"))
        classifier = Classifier(f"{name}_model", steps=2, max_length=20, in_scope_rate=0.6)
        classifier.fit(texts[:72:2], labels[:72:2], descriptions={404: "lost parcel"}, unlabelled=texts[1:72:2])
        classifier.save(f"{name}_classifier")
        expected["classifiers"][name] = {
            "classes": classifier.classes_.tolist(),
            "probabilities": classifier.predict_proba(queries).tolist(),
            "in_scope": classifier.in_scope(queries).tolist(),
            "accuracy": classifier.report_.accuracy,
        }

    for name, command in INTERRUPTED_COMMANDS.items():
        run_command(f"{command} --out temporary_{name}")
        result, run = ("best", "trials/001") if name == "sweep" else (".", ".")
        weights = load_file(f"temporary_{name}/{result}/last/model.safetensors")
        expected["resumed"][name] = {
            "command": f"{command} --out {name}",
            "test_accuracy": read_json(f"temporary_{name}/{result}/result.json")["test"]["accuracy"],
            "weight_norms": {key: value.norm().item() for key, value in weights.items()},
        }
        interrupt_command(f"{command} --out {name}", f"{name}/{run}/checkpoints/progress.json")
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    archive_path = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as directory, tarfile.open(archive_path, "w:xz") as archive:
        os.chdir(directory)
        os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # or that commit's trials cannot find a relative --encoder
        write_artifacts()
        for path in sorted(Path().iterdir()):
            if not path.name.startswith("temporary_") and not path.name.endswith("_source"):
                archive.add(path)
