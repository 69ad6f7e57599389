"""Ranks import libraries wherever the host found them, and are sent the user's own modules."""

import sysconfig
import venv

import pytest

from tests.processes import CLI, ROOT, execute, mpirun, write_script

MODEL = """
    import sys
    sys.path += sys.argv[1:]
    import replicasim as rs
    from helper import kernel

    ir = rs.Ir(2)
    with ir.main_graph:
        out = rs.d2h_stream((), rs.float32)
        rs.ops.host_store(out, rs.ops.custom_op(kernel)(rs.variable(2.0)))
    with rs.Session(ir) as session:
        print(session.run()[out])
"""


@pytest.mark.parametrize("through", ["PYTHONPATH", ".pth", "sys.path"])
def test_numpy_outside_site_packages(tmp_path, through):
    write_script(tmp_path, "import numpy as np\ndef kernel(x): return np.square(x)", "helper.py")
    venv.create(tmp_path / "bare", symlinks=True)
    folders = [sysconfig.get_path("platlib"), str(ROOT)]
    command, env = [tmp_path / "bare/bin/python", write_script(tmp_path, MODEL)], {}
    if through == "PYTHONPATH":
        env["PYTHONPATH"] = ":".join(folders)
    elif through == ".pth":
        site_packages = next(tmp_path.glob("bare/lib/*/site-packages"))
        (site_packages / "outside.pth").write_text("\n".join(folders))
    else:
        command += folders
    result = execute(*command, env=env)
    assert (result.stdout, result.stderr) == ("[4. 4.]\n", "")


def test_a_library_is_imported_and_a_module_beside_it_is_sent(tmp_path):
    target = tmp_path / "target"
    (target / "locked-1.dist-info").mkdir(parents=True)
    (target / "locked-1.dist-info/RECORD").write_text("locked.py,,\n")
    library = """
        import threading
        lock = threading.Lock()  # which cannot be pickled

        def triple(x):
            with lock:
                return 3 * x
    """
    helper = """
        import os
        import locked
        os.remove(__file__)

        def kernel(x):
            return locked.triple(x)
    """
    write_script(target, library, "locked.py")
    write_script(target, helper, "helper.py")
    result = execute(*mpirun(2), *CLI, "run", write_script(tmp_path, MODEL), target)
    assert (result.stdout, result.stderr) == ("[6. 6.]\n", "")
