import subprocess
import sys


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_numpyro_still_works_if_arviz_is_imported_first():
    run("import arviz, genbayes, numpyro; numpyro.factor('x', 0.0)")


def test_importing_starts_no_backend_and_loads_no_plotting():
    run(
        "import sys, genbayes, jax, numpyro; numpyro.set_host_device_count(3);"
        "assert jax.local_device_count() == 3;"
        "assert not {'arviz', 'matplotlib'} & set(sys.modules)"
    )
