import numpy as np
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from covey.tasks.base import Task


class Intents(Task):
    classifies, base = True, "sentence-transformers/all-MiniLM-L6-v2"

    def data(self, node):  # --data is a CSV file with a header, and a text and a label in each row
        texts, names = np.loadtxt(self.setup.data, object, comments=None, delimiter=",", skiprows=1, quotechar='"').T
        classes, labels = np.unique(names, return_inverse=True)
        self.encoding["classes"] = classes.tolist()  # stored with the model, which can then be built without the data
        tokens = AutoTokenizer.from_pretrained(self.base)(list(texts), padding=True, truncation=True, max_length=32)
        rows = [{key: tokens[key][row] for key in tokens} | {"labels": label} for row, label in enumerate(labels)]
        return self.divide(rows[self.setup.nodes.index(node) :: len(self.setup.nodes)], node)

    def model(self):
        net = AutoModelForSequenceClassification.from_pretrained(self.base, num_labels=len(self.encoding["classes"]))
        return get_peft_model(net, LoraConfig(task_type="SEQ_CLS", r=8))

    def metrics(self, logits, labels):
        return {"accuracy": (logits.argmax(1) == labels).float().mean()}
