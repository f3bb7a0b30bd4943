"""`python -m tf_impl.trial MAJOR JSON` exits with 0 if that Keras can build the user's model."""

import json
import sys
from typing import Any

from tf_impl.keras_version import activate
from twinrun.shared.model.factories import Factories, is_saved_model


def build(references: dict[str, str], arguments: dict[str, Any]) -> None:
    from tf_impl.build import load_model

    factories = Factories()
    for key, reference in references.items():
        if is_saved_model(reference):
            load_model(reference, "float32")
        else:
            factories.call(key, reference, **(arguments if key == "model.tf" else {}))


if __name__ == "__main__":
    activate(int(sys.argv[1]))
    build(*json.loads(sys.argv[2]))
