"""The tiny MiMo, GLM-5.3-Flash and DeepSeek-V4 of the test vectors, to be changed."""

import re

import numpy as np

from support.checkpoints import Stored, read_tensors, vector_model
from support.latent_checkpoints import ListedCheckpoint

PLAIN_MODELS = ["mimo_v2_flash", "glm5_next", "deepseek_v4"]
QUANTIZED_MODELS = ["mimo_v2", "deepseek_v4_fp4"]
_NEVER_QUANTIZED = re.compile(r"embed|head|visual|\.gate$|compressor|weights_proj|eh_proj")
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def expected_of(name):
    return {
        key: each.array for key, each in read_tensors(vector_model(name) / "expected.safetensors").items()
    }


class FlashCheckpoint(ListedCheckpoint):
    def __init__(self, name, **options):
        super().__init__(vector_model(name))
        self.config.get("text_config", self.config).update(options)

    @property
    def shapes(self):
        matrices = {name: each.array.shape for name, each in self.tensors.items() if each.array.ndim == 2}
        own = {
            name.removesuffix(".weight"): shape
            for name, shape in matrices.items()
            if name.endswith(".weight")
        }
        self._shapes = getattr(self, "_shapes", {}) | own
        return self._shapes

    @property
    def linears(self):
        return [module for module in self.shapes if not _NEVER_QUANTIZED.search(module)]

    def slice_groups(self):
        """As exllamav3 stores DeepSeek-V4's wo_a."""
        for module in [module for module in self.shapes if module.endswith("wo_a")]:
            whole = self.tensors.pop(f"{module}.weight")
            del self._shapes[module]
            for group, part in enumerate(np.split(whole.array, self.config["o_groups"])):
                self.tensors[f"{module}.slice.{group}.weight"] = Stored(whole.dtype, part)
        return self

    def fuse_delta_net(self):
        """As exllamav3 may store GLM-5.3-Flash's."""
        for module in [module for module in self.shapes if module.endswith("self_attn.v_proj")]:
            parts = [
                self.tensors.pop(module.replace("v_proj", f"{name}_proj.weight")).array for name in "qkv"
            ]
            self.tensors[module.replace("v_proj", "qkv_proj.weight")] = Stored("BF16", np.concatenate(parts))
        return self

    def widen_projections(self):
        """MiMo's qkv_proj, from FP8 to bf16."""
        for module in [module for module in self.shapes if module.endswith("qkv_proj")]:
            weight = Stored.of("BF16", self.tensors[f"{module}.weight"].values / 1024)
            self.change(module, {".weight": weight, ".weight_scale_inv": None})
        return self

    def split_projections(self):
        """MiMo's two shards of qkv_proj in bf16, as three modules."""
        for module in [module for module in self.shapes if module.endswith("qkv_proj")]:
            shards = self.tensors.pop(f"{module}.weight").array.reshape(2, -1, 128)
            kv_heads = (shards.shape[1] - 2 * 192) // (192 + 128)
            for letter, part in zip("qkv", np.split(shards, [2 * 192, (2 + kv_heads) * 192], 1), strict=True):
                self.tensors[module.replace("qkv", letter) + ".weight"] = Stored(
                    "BF16", part.reshape(-1, 128)
                )
        return self

    def widen_experts(self):
        """From MXFP4 to bf16."""
        for module in [module for module in self.shapes if ".experts." in module]:
            codes = self.tensors[f"{module}.weight"].array.view("u1")
            scales = self.tensors.pop(f"{module}.scale", None) or self.tensors.pop(f"{module}.weight_scale")
            values = _E2M1[np.stack([codes & 15, codes >> 4], -1)].reshape(len(codes), -1)
            self.tensors[f"{module}.weight"] = Stored.of(
                "BF16", values * np.exp2(scales.array - 127.0).repeat(32, 1)
            )
        return self
