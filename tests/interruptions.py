import pytest

import pcp_core as pcp
from pcp_core.training.batches import Batches


def interrupt_run(monkeypatch, recipe, out, **options):
    """Start a toy recipe, and stop it at the fifth of its six steps, after a checkpoint."""
    load_batch = Batches.__getitem__

    def load_until_interrupt(batches, step):
        if step == 4:
            raise KeyboardInterrupt
        return load_batch(batches, step)

    with monkeypatch.context() as patch:
        patch.setattr(Batches, "__getitem__", load_until_interrupt)
        with pytest.raises(KeyboardInterrupt):
            pcp.run(recipe, out=out, progress=False, **options)
