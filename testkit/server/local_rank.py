"""A scheduler and one rank in this process, so that a test decides every step."""

from collections import defaultdict, deque

from candelabra.comm.collectives import Alone
from candelabra.comm.messages import Capacity
from candelabra.daemon.step.grammar_mask import Guides
from candelabra.daemon.step.runner import Runner
from candelabra.models.config import read_config
from candelabra.models.decoder import Decoder
from candelabra.models.specs.layer import DeltaNetSpec
from candelabra.models.weights.loader import Loader
from candelabra.models.weights.saved import SavedWeights
from candelabra.pretrained.cache import read_resolved
from candelabra.pretrained.sources import open_source
from candelabra.runtime.scheduling.scheduler import Scheduler


def load_model(folder, ops, drafts=0, isq=None, has_vision=False):
    config = read_config(folder)
    files = SavedWeights(open_source(folder), config)
    model = Decoder(Loader(config, files, ops, isq=isq), Alone(), drafts, has_vision)
    files.finish()
    return model


class Local:
    def __init__(self, model, folder=None, *, drafts=0, lookups=0, price=0.0, caching=True, **limits):
        """Drafts cost `price`, whatever the clock says."""
        sizes = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64, "pages": 64} | limits
        hybrid = any(isinstance(layer.mixer, DeltaNetSpec) for layer in model.config.layers)
        sizes["image_tokens"] = sizes["max_model_len"] * bool(model.tower)
        capacity = Capacity(model.config.vocab, slots=(sizes["max_num_seqs"] + 4) * hybrid, **sizes)
        self.scheduler = Scheduler(capacity, caching, max(drafts, lookups))
        self.scheduler.prices.quote = lambda sequences: price
        self.runner = Runner(
            model, capacity, folder and Guides(read_resolved(folder).tokenizer, capacity.vocab), lookups
        )
        self.runner.allocate_cache(capacity.pages, capacity.slots)
        self.outputs, self._flights = defaultdict(list), deque()

    def tick(self):
        while step := self.scheduler.schedule():
            self._flights.append(self.runner.launch(step))
        if self._flights:
            for seq, output in self.scheduler.complete(self._flights.popleft().result):
                self.outputs[seq].append(output)

    def serve(self, *requests):
        seqs = [self.scheduler.add(request) for request in requests]
        while self._flights or not all(seq.done for seq in seqs):
            self.tick()
        return [self.outputs[seq] for seq in seqs]
