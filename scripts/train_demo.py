"""Train the bundled digit classifier and write it, with a sample request, to the demo folder.

Run it with the development environment's Python. It takes a few seconds and is seeded.
"""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import tenserve_engine

DEMO = Path(__file__).parents[1] / "app" / "tenserve" / "demo"
SEED = 0
BRIGHTEST = 16
SAMPLE_DIGIT = 7
CREDIT = (
    "Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak "
    "(UCI Machine Learning Repository, CC BY 4.0), as bundled with scikit-learn"
)


def export(classifier: MLPClassifier, accuracy: str) -> onnx.ModelProto:
    weights = {
        "brightest": BRIGHTEST,
        "hidden.weight": classifier.coefs_[0],
        "hidden.bias": classifier.intercepts_[0],
        "output.weight": classifier.coefs_[1],
        "output.bias": classifier.intercepts_[1],
    }
    nodes = [
        helper.make_node("Div", ["pixels", "brightest"], ["scaled"], "scale"),
        helper.make_node("Gemm", ["scaled", "hidden.weight", "hidden.bias"], ["sums"], "hidden"),
        helper.make_node("Relu", ["sums"], ["features"], "rectify"),
        helper.make_node(
            "Gemm", ["features", "output.weight", "output.bias"], ["logits"], "output"
        ),
        helper.make_node("Softmax", ["logits"], ["probabilities"], "normalize", axis=1),
        helper.make_node("ArgMax", ["logits"], ["digit"], "choose", axis=1, keepdims=0),
    ]
    graph = helper.make_graph(
        nodes,
        "digits",
        [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, ["batch", 64])],
        [
            helper.make_tensor_value_info("digit", TensorProto.INT64, ["batch"]),
            helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", 10]),
        ],
        [numpy_helper.from_array(np.asarray(w, np.float32), name) for name, w in weights.items()],
    )
    model = helper.make_model(
        graph,
        ir_version=8,
        opset_imports=[helper.make_opsetid("", 17)],
        producer_name="tenserve",
        doc_string=(
            "Reads a handwritten digit from an 8 x 8 image, given row by row as 64 pixels "
            f"from 0 (paper) to {BRIGHTEST} (ink). Held-out accuracy: {accuracy}. Data: {CREDIT}."
        ),
    )
    helper.set_model_props(model, {"held_out_accuracy": accuracy, "training_data": CREDIT})
    onnx.checker.check_model(model, full_check=True)
    return model


def request_for(image: np.ndarray) -> str:
    """A `/predict` body, laid out so that the digit can be seen in it."""
    rows = (", ".join(f"{pixel:2.0f}" for pixel in row) for row in image.reshape(8, 8))
    body = '{"inputs": {"pixels": [[\n  ' + ",\n  ".join(rows) + "\n]]}}\n"
    assert json.loads(body)["inputs"]["pixels"] == [image.tolist()]
    return body


def main() -> None:
    images, digits = load_digits(return_X_y=True)
    train_images, test_images, train_digits, test_digits = train_test_split(
        images, digits, test_size=0.25, stratify=digits, random_state=SEED
    )
    classifier = MLPClassifier((64,), alpha=0.01, max_iter=1000, random_state=SEED)
    classifier.fit(train_images / BRIGHTEST, train_digits)
    right = int((classifier.predict(test_images / BRIGHTEST) == test_digits).sum())
    accuracy = f"{right / len(test_digits):.1%} ({right} of {len(test_digits)} images)"
    print(f"Held-out accuracy: {accuracy}")

    onnx.save(export(classifier, accuracy), DEMO / "digits.onnx")
    tenserve_engine.load(DEMO / "digits.onnx").save(DEMO / "digits-rten.rten")
    (DEMO / "request.json").write_text(request_for(test_images[test_digits == SAMPLE_DIGIT][0]))


if __name__ == "__main__":
    main()
