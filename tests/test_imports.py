"""What a process does not need, it does not import."""

import cobia.cudnn
from cobia.bench import resnet


def test_a_resnet_on_the_gpu_imports_no_other_model_or_backend(run_python, tmp_path):
    resnet.write_checkpoint(tmp_path, small=True)
    code = """
        import sys
        import cobia as cb, cobia.cudnn.graph

        cb.models.load(sys.argv[1], "cuda")
        print(*sys.modules)
    """
    loaded = set(run_python(code, tmp_path).stdout.split())
    assert "cobia.models.resnet.model" in loaded
    assert not loaded & {
        "cobia.models.llama.model",
        "cobia.models.mimi.model",
        "cobia.cudnn.typed",
        "cobia.cpu.conv",
    }


def test_the_typed_cudnn_api_loads_on_first_use(run_python):
    code = "import cobia.cudnn; print(*dir(cobia.cudnn)); from cobia.cudnn import *; print(RNN.__name__)"
    listed, name = run_python(code, emulate=False).stdout.splitlines()
    assert set(cobia.cudnn.__all__) <= set(listed.split())
    assert name == "RNN"
    assert not hasattr(cobia.cudnn, "absent")


def test_the_backend_and_the_importer_do_not_load_the_exporter(run_python):
    loaded = run_python(
        "import sys, cobia.onnx, cobia.torch; print(*sys.modules)", emulate=False
    ).stdout.split()
    assert "cobia.torch.exporter" in loaded and "cobia.exporting.manifest" not in loaded
