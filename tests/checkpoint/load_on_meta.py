"""Loads checkpoints of GLM-5.3-Flash as a rank on an sm_80 card would, and prints what each one's models hold.

Run it as a program, under `tests/fake_driver.py`. The weights go to PyTorch's meta device and are not laid out for
Marlin, so this checks their names, shapes and formats, but not their values.
"""

import json
import os
import sys
from pathlib import Path

import torch

from tests.placement.models.vllm_sizes import Idle, OnMeta, join_groups, stand_in_for_cuda


def load(folder, launch):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.model_loader import base_loader

    from rigserve.patches import rebind
    from rigserve.patches.loader.stage import StageLoader
    from rigserve.placement.models.config import config_from_folder
    from rigserve.serve_apps.protocol.service import Model
    from rigserve.serve_apps.replica.vllm_server import engine_config, parse_args

    found = []

    class Loader(StageLoader):
        def load_weights(self, model, model_config):
            loaded = model.load_weights(self.get_all_weights(model_config, model))
            experts = {type(each.quant_method).__name__ for each in model.modules() if isinstance(each, RoutedExperts)}
            unloaded = {name.rpartition(".")[2] for name, _ in model.named_parameters() if name not in loaded}
            found.append({"experts": sorted(experts), "unloaded": sorted(unloaded)})

    rebind.apply("flash")
    base_loader.process_weights_after_loading = base_loader.log_model_inspection = Idle
    os.environ.update(launch.engine_env({}))
    settings = Model(served_name="m", model=folder, layout=launch.plan.layout, vllm_args=("--enforce-eager",))
    config = engine_config(parse_args(settings, launch, folder, config_from_folder(Path(folder))), launch)
    config.device_config.device = torch.device("meta")
    join_groups(1, 1, 0)
    torch.distributed.get_rank = lambda group=None: 0  # The groups are stand-ins, so PyTorch knows of none.
    with set_current_vllm_config(config), OnMeta():
        for model_config in (config.model_config, config.speculative_config.draft_model_config):
            Loader(config.load_config).load_model(config, model_config)
    return found


if __name__ == "__main__":
    stand_in_for_cuda(80)
    from rigserve.placement.launch.settings import Launch

    cases = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps([load(folder, Launch.model_validate(launch)) for folder, launch in cases]))
