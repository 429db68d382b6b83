import pytest
import torch
from torch import nn

import pcp_core as pcp
from pcp_core.utils.devices import disable_tf32
from tests.commands import run_cli, run_cli_json
from tests.toy_data import write_data


class Tf32Recorder(nn.Conv2d):
    """Appends cuDNN's setting at each call with values to a list that its copies share."""

    flags = []  # noqa: RUF012

    def forward(self, x):
        if type(x) is torch.Tensor and not x.is_meta and x.any():
            self.flags.append(torch.backends.cudnn.allow_tf32)
        return super().forward(x)


@pytest.mark.parametrize(
    "measure",
    [
        lambda model: pcp.drift(model, size=8),
        lambda model: pcp.probe(model, paddings=["pcp"], crop=8, count=1, progress=False),
        lambda model: pcp.evaluate(model, "photos", ["task=restoration", "task.noise=0.1"]),
    ],
    ids=["drift", "probe", "evaluate"],
)
def test_measurement_runs_without_tf32_and_restores_it(working_directory, measure):
    write_data(working_directory, 1)
    model = pcp.convert(Tf32Recorder(3, 3, 3, padding=1), "pcp")
    Tf32Recorder.flags.clear()
    measure(model)
    assert set(Tf32Recorder.flags) == {False}
    assert torch.backends.cudnn.allow_tf32


def test_disable_tf32_restores_the_flag_after_an_error():
    with pytest.raises(ZeroDivisionError), disable_tf32():
        _ = 1 / 0
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    "arguments",
    [
        ["convert", "--padding", "pcp"],
        ["probe"],
        ["predict", "photos", "--out", "out"],
        ["eval", "photos"],
        ["export", "--out", "model.pt2"],
        ["bench"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_command_rejects_an_absent_device(working_directory, arguments):
    write_data(working_directory, 1)
    result = run_cli(arguments[0], "srresnet.coco_x2", *arguments[1:], "--device", "cuda:99")
    assert "The device 'cuda:99' is unavailable" in result.stderr


def test_precision_option_applies_to_eval(working_directory):
    write_data(working_directory, 1)
    arguments = ["eval", "srresnet.coco_x2", "photos", "task.patch=8", "metrics=[mse]"]
    full, half, by_key = (
        run_cli_json(*arguments, *options)["scores"]
        for options in ([], ["--precision", "bf16-mixed"], ["hardware.precision=bf16-mixed"])
    )
    assert full != half == by_key
