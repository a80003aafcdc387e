import json
import subprocess
import sys

import pytest

import mrfpn_jax
from docs import key_table
from mrfpn_jax.commands.tables import summary_table
from mrfpn_jax.config.defaults import efficientdet
from mrfpn_jax.config.derived import derive_length, derive_schedule, short_run_advice
from mrfpn_jax.config.keys import flatten, override
from mrfpn_jax.config.loading import shipped_configs
from mrfpn_jax.config.validation import validated
from mrfpn_jax.main import main
from tests.helpers import ROOT
from tests.tiny import shrink_backbones, tiny_config


def derived(name, images, **settings):
    config = mrfpn_jax.get_config(name)
    config.train.update(settings)
    derive_length(config, images)
    derive_schedule(config, images)
    return config


@pytest.mark.parametrize("name", [x for x in shipped_configs() if "_d" in x and "plus" not in x])
def test_mrfpn_configs_keep_the_papers_settings(name):
    config = validated(mrfpn_jax.get_config(name))
    train, neck = config.train, config.model.neck
    batch = 128 if name.endswith("_pod") else 16
    assert (train.batch_size, train.epochs, train.optimizer) == (batch, 100, "sgd")
    assert (train.momentum, train.weight_decay) == (0.9, 4e-5)
    assert (neck.skip, neck.cam) == (("coarser", True) if "mrfpn" in name else ("same", False))
    assert (neck.pooling, neck.residual_from) == ("avg+max", "backbone")
    assert config.data.source.startswith("tfds:voc" if "voc" in name else "tfds:coco/2017")


@pytest.mark.parametrize("neck", ["fpn", "mgfpn"])
@pytest.mark.parametrize(
    ("name", "backbone", "batch", "steps", "scales"),
    [
        ("fcos_r50", "resnet50", 8, 90_000, (1, 1)),
        ("fcos_mobilenetv2", "mobilenetv2", 16, 90_000, (1, 1)),
        ("fcos_r101", "resnet101", 16, 180_000, (0.8, 1)),
        ("fcos_x101_32x8d", "resnext101_32x8d", 16, 180_000, (0.8, 1)),
        ("fcos_x101_64x4d", "resnext101_64x4d", 16, 180_000, (0.8, 1)),
    ],
)
def test_mgfpn_configs_keep_the_papers_settings(name, neck, backbone, batch, steps, scales):
    config = validated(derived(f"{name}_{neck}", 118_287))
    train, model = config.train, config.model
    assert (model.head.name, model.backbone, model.neck.name) == ("fcos", backbone, neck)
    assert (train.batch_size, train.steps, train.learning_rate) == (batch, steps, 0.01)
    assert (train.optimizer, train.schedule, train.weight_decay) == ("sgd", "steps", 1e-4)
    assert (config.data.image_size, config.data.scale_range) == ("800/1333", scales)
    assert model.freeze_bn == (backbone != "mobilenetv2")


@pytest.mark.parametrize(
    "name", [name for name in shipped_configs() if "rcnn" in name or "rpn" in name]
)
def test_two_stage_configs_keep_the_1x_schedule(name):
    config = validated(derived(name, 118_287))
    train, model = config.train, config.model
    assert f"{model.head.name}_r{model.backbone[6:]}_{model.neck.name}" == name
    assert (train.batch_size, train.steps, train.learning_rate) == (16, 90_000, 0.02)
    assert (config.data.image_size, config.data.scale_range) == ("800/1333", (0.8, 1))


def test_only_a_short_run_is_told_what_would_do_better():
    assert not list(short_run_advice(derived("fcos_r50_fpn", 118_287)))
    optimizer, head = short_run_advice(derived("fcos_r50_fpn", 200, steps=300))
    assert optimizer.endswith("optimizer=adamw")
    assert head.endswith("name=fcos_improved")


def test_rates_by_length_fall_with_the_run_but_never_override_the_user():
    def rates(**settings):
        train = derived("mrfpn_plus_d0", 1000, **{"batch_size": 8} | settings).train
        return train.learning_rate, train.backbone_learning_rate

    assert rates(steps=100) == rates(steps=500) == (6e-3, 6e-5)
    assert rates(steps=5000) == pytest.approx((6e-3 / 10**0.3, 6e-5))
    assert rates(steps=125, batch_size=32) == pytest.approx((1.2e-2, 1.2e-4))
    assert rates(steps=100, learning_rate=1e-5) == (1e-5, 1e-5)
    assert rates(steps=100, backbone_learning_rate=1e-3) == (6e-3, 1e-3)
    assert rates(steps=10_000, optimizer="sgd") == (0.01, None)
    config = mrfpn_jax.get_config("mrfpn_plus_d0")
    config.model.pretrained, config.train.steps = False, 100
    derive_schedule(config, 1000)
    assert config.train.backbone_learning_rate is None, "a random backbone has nothing to keep"
    assert (config.model.freeze_bn, config.model.frozen_stages) == (False, 0)


def test_frozen_bn_gets_a_gentle_start_and_a_lower_rate_on_a_short_run():
    long, short = (derived("faster_rcnn_r50_fpn", 200, steps=n).train for n in (90_000, 100))
    assert (long.learning_rate, long.warmup_steps, long.warmup_from) == (0.02, 1000, 0.001)
    assert (short.learning_rate, short.warmup_steps) == (pytest.approx(0.002), 10)


def test_epochs_replace_a_papers_steps():
    assert derived("fcos_r50_fpn", 200, epochs=2).train.steps == 50


def test_a_part_brings_its_defaults_but_keeps_what_is_set():
    config = mrfpn_jax.get_config("fcos_r50_mgfpn")
    override(config, {"model.head.box_weight": 3, "model.neck.attention": "gate"})
    override(config, {"model.head.name": "retinanet", "model.pretrained": False})
    model = validated(config).model
    assert (model.head.box_loss, model.head.anchor_octaves, model.freeze_bn) == ("l1", 3, False)
    assert (model.head.box_weight, model.neck.attention) == (3, "gate")


def test_a_full_run_derives_efficientdets_values():
    config = derived("mrfpn_d1", 118_287)
    train = config.train
    assert (train.steps, train.warmup_steps, train.learning_rate) == (739_294, 7393, 0.02)
    assert (train.ema_decay, config.model.bn_momentum) == (0.9998, 0.99)
    assert config.data.scale_range == (0.1, 2.0)
    assert config.model.head.output_init == "fan_in"


@pytest.mark.parametrize("batch", [128, 1024])
def test_the_rate_stops_growing_with_the_batch(batch):
    config = validated(mrfpn_jax.get_config("mrfpn_d1_pod"))
    config.train.update(batch_size=batch, steps=20_000)
    derive_schedule(config, 118_287)
    assert config.train.learning_rate == pytest.approx(0.16)


def test_a_short_run_derives_milder_values_but_keeps_what_is_set():
    config = derived("mrfpn_d0", 200, steps=300, batch_size=8, learning_rate=0.5)
    assert (config.train.warmup_steps, config.train.learning_rate) == (30, 0.5)
    assert (config.model.bn_momentum, config.data.scale_range) == (0.9, (0.8, 1.3))
    assert config.train.ema_decay**300 < 1e-6
    assert config.model.head.output_init == "small"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("data.image_size", "256", (256, 256)),
        ("data.image_size", "256,384", (256, 384)),
        ("data.image_size", "[256, 384]", (256, 384)),
        ("data.image_size", "600 / 1000", "600/1000"),
        ("model.neck.mgconv_groups", "1,2,4,8", (1, 2, 4, 8)),
        ("model.neck.attention_groups", "unfixed", "unfixed"),
        ("data.source", "2007", "2007"),
        ("data.train_split", "2017", "2017"),
        ("data.scale_range", "(1, 1)", (1, 1)),
        ("model.pretrained", "false", False),
        ("model.neck.cam", "0", False),
        ("model.neck.pooling", "none", "none"),
        ("train.steps", "1e3", 1000),
        ("train.steps", "None", None),
        ("train.learning_rate", "1", 1.0),
    ],
)
def test_values_as_users_type_them(key, text, value):
    config = mrfpn_jax.get_config("mrfpn_d0")
    override(config, {key: text})
    assert validated(config)[key] == value


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--config.train.batchsize=4", "Did you mean train.batch_size?"),
        ("--config.image_size=256", "Did you mean data.image_size?"),
        ("--config.train.steps=many", "train.steps must be a whole number"),
        ("--config.train.steps=True", "train.steps cannot be True"),
        ("--config.train.batch_size=0", "train.batch_size must be above 0"),
        ("--config.train.batch_size=None", "train.batch_size needs a value"),
        ("--config.train.optimizer=adam", "Choose from: sgd, adamw"),
        ("--config.data.image_size=250", "Use 224 or 256"),
        ("--config.data.image_size=64", "Use 128"),
        ("--config.data.source=/no/such/folder", "/no/such/folder does not exist"),
        (f"--config.data.source={ROOT}/configs", "found no data set"),
        ("--config.data.source=tfds:mnist", "Choose from: tfds:coco"),
        ("--config.data.eval_split=valid", "Did you mean val?"),
        ("--config.data.max_objects=2", "train needs 4"),
        ("--config.model.num_classes=2", "train needs 3"),
        ("--config.model.pretrained=/no/such.safetensors", "does not exist"),
        ("--config.data.image_size=1333/800", "the short side first"),
        ("--config.data.image_size=800,1333", 'write "800/1333"'),
        ("--config.train.accumulate=3", "must divide train.batch_size"),
        ("--config.model.backbone=resnet34", "Choose from: efficientnet_b0"),
        ("--config.model.neck.name=Mine", "calls use_neck"),
        ("--config.model.neck.mgconv=True", "are for fpn and mgfpn"),
        ("--config.model.neck.mgconv_groups=1,2", "four whole numbers"),
        ("--config.model.head.centre_radius=1.5", "is for FCOS"),
        ("--config.model.neck.top_down=False", "are for fpn and mgfpn"),
        ("--config=mask_rcnn_r50_fpn", "tfds:coco/2017 has none. Set data.source"),
        ("--config=mrfpn_d11", "Did you mean mrfpn_d1?"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(argument, message, tmp_path, capsys):
    assert main(["--config=quickstart", argument, f"--workdir={tmp_path}/run"]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert len(output.err.splitlines()) <= 4
    assert not output.out
    assert not list(tmp_path.iterdir())


def test_a_mistyped_key_in_a_file_names_its_line(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "import mrfpn_jax\n"
        "def get_config():\n"
        "    config = mrfpn_jax.get_config('mrfpn_d0')\n"
        "    config.train.epoch = 3\n"
        "    return config\n"
    )
    with pytest.raises(mrfpn_jax.UserError, match=r"(?s)mine\.py, line 4.*epochs"):
        mrfpn_jax.get_config(file)


def test_mistakes_are_answered_before_jax_is_imported():
    script = (
        "import sys; from mrfpn_jax.main import main\n"
        "assert main(['--config=mrfpn_d1', '--config.sed=1']) == 2\n"
        "assert main(['--config=mrfpn_d1', '--config.data.source=/no/such']) == 2\n"
        "assert 'jax' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    ("size", "parameters", "gflops"),
    [(0, 3_880_067, 2.54), (1, 6_625_898, 6.10), (2, 8_097_039, 11.0)],
)
def test_summary_gives_the_published_counts(size, parameters, gflops, capsys):
    main(["summary", f"--config=efficientdet_d{size}", "--config.model.num_classes=90", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["parameters"] == parameters
    assert sum(part["parameters"] for part in report["parts"].values()) == parameters
    # The published figures also count some element-wise operations.
    assert report["flops"] / 1e9 == pytest.approx(gflops, rel=0.04)


def test_mask_rcnn_has_torchvisions_parameters_but_the_backgrounds_box_and_mask():
    config = mrfpn_jax.get_config("mask_rcnn_r50_fpn")
    config.model.num_classes = 90
    report = mrfpn_jax.summary(config)
    assert report["parameters"] == 44_454_513 - 4 * 1025 - 257
    # For each of 100 detections: four 3x3s, the upsampling, and one class's 1x1.
    assert report["parts"]["mask_head"]["flops"] == 100 * 14**2 * 256 * (36 * 256 + 4 * 256 + 4)


def test_summary_times_the_model_and_its_neck(monkeypatch):
    shrink_backbones(monkeypatch)
    report = mrfpn_jax.summary(tiny_config(), time=True)
    assert report["fps"] > 0
    assert report["neck_seconds"] > 0
    assert "FPS with NMS" in summary_table(report)


def test_the_table_of_keys_is_that_of_the_schema():
    page = key_table.PAGE.read_text()
    assert key_table.rebuilt(page) == page, "run: python -m docs.key_table"
    assert [key for key in flatten(efficientdet(0)) if f"`{key}`" not in page] == []
