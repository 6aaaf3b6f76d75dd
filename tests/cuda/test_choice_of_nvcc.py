"""Which nvcc is taken, among fake ones that fail as the real ones do."""

import pytest

from strata_core.util.errors import BackendError
from strata_cuda import compiler

OLD_FOR_THE_CARD = "nvcc fatal   : Unsupported gpu architecture 'compute_120'"
OLD_FOR_GCC = "host_config.h:143:2: error: #error -- unsupported GNU version! gcc versions later than 13"
OLD_FOR_GLIBC = 'mathcalls.h(206): error: exception specification is incompatible with that of previous "rsqrt"'


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


class Machine:
    def __init__(self, root):
        self.root = root
        self.host("14.2")

    def host(self, version):
        program(self.root / "g++", f"echo g++ {version}")

    def nvcc(self, place, release, complaint=None, when="*"):
        """It complains of a compile whose arguments match `when`."""
        top = self.root / {"system": "system", "wheel": "site/nvidia/cu13"}[place]
        (self.root / f"{place}.txt").write_text(f"a warning\n{complaint}\n1 more line\n")
        failure = f"case \"$*\" in {when}) /bin/cat '{self.root}/{place}.txt' >&2; exit 1;; esac" if complaint else ""
        return program(
            top / "bin" / "nvcc",
            f"""case $1 in
            --version) echo 'Cuda compilation tools, release {release}';;
            --dryrun) echo '#$ TOP={top}';;
            *) echo {place} >>'{self.root}/compiles'; {failure}
            esac""",
        )

    def compiles(self):
        return (self.root / "compiles").read_text().split()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("STRATA_NVCC", raising=False)
    for name, place in {"CUDA_HOME": "system", "PATH": "system/bin", "CXX": "g++", "STRATA_HOME": "home"}.items():
        monkeypatch.setenv(name, str(tmp_path / place))
    monkeypatch.setattr("sys.path", [str(tmp_path / "site")])
    return Machine(tmp_path)


def chosen(architecture="sm_120", driver=13):
    return compiler.toolchain(architecture, driver).compile[0]


def test_the_system_toolkit_is_preferred_only_if_the_driver_runs_it(machine):
    system, wheel = machine.nvcc("system", "14.1"), machine.nvcc("wheel", "13.2")
    assert (chosen(driver=14), chosen(driver=13), chosen(driver=None)) == (system, wheel, system)
    with pytest.raises(BackendError, match="is CUDA 14 but the driver runs only 12"):
        chosen(driver=12)
    assert (len(compiler.clashes(driver=12)), compiler.clashes(driver=13)) == (2, [])


def test_a_toolkit_is_passed_over_only_for_cards_that_it_does_not_know(machine):
    system, wheel = machine.nvcc("system", "12.4", OLD_FOR_THE_CARD, "*sm_120*"), machine.nvcc("wheel", "13.2")
    assert (chosen("sm_120"), chosen("sm_89")) == (wheel, system)


@pytest.mark.parametrize(("release", "complaint"), [("12.8", OLD_FOR_GCC), ("13.0", OLD_FOR_GLIBC), ("11.8", None)])
def test_a_toolkit_that_is_too_old_is_passed_over(machine, release, complaint):
    machine.nvcc("system", release, complaint)
    assert machine.nvcc("wheel", "13.2") == chosen()


@pytest.mark.parametrize(("build", "is_sound"), [("51", False), ("78", False), ("86", True)])
def test_a_build_that_miscompiles_is_the_last_resort(machine, build, is_sound):
    system = machine.nvcc("system", f"13.2, V13.2.{build}")
    assert chosen() == system
    wheel = machine.nvcc("wheel", "13.2, V13.2.86")
    assert chosen() == (system if is_sound else wheel)


@pytest.mark.parametrize("text", ["exit 127", "echo release 13.0"])
def test_a_broken_toolkit_is_passed_over(machine, text):
    program(machine.root / "system/bin/nvcc", text)
    assert machine.nvcc("wheel", "13.2") == chosen()


def test_one_line_names_each_compiler_and_its_fault_and_a_failure_is_not_remembered(machine):
    system, wheel = machine.nvcc("system", "12.4", OLD_FOR_THE_CARD), machine.nvcc("wheel", "13.0", OLD_FOR_GLIBC)
    with pytest.raises(BackendError) as raised:
        chosen()
    (line,) = str(raised.value).splitlines()
    assert f"{system} fails (nvcc fatal : Unsupported gpu" in line
    assert f"{wheel} fails ({OLD_FOR_GLIBC})" in line
    machine.nvcc("wheel", "13.0")
    assert chosen() == wheel


def test_strata_nvcc_means_that_one_alone(machine, monkeypatch):
    system, wheel = machine.nvcc("system", "12.4", OLD_FOR_THE_CARD, "*sm_120*"), machine.nvcc("wheel", "13.2")
    monkeypatch.setenv("STRATA_NVCC", wheel)
    assert chosen("sm_89") == wheel
    monkeypatch.setenv("STRATA_NVCC", system)
    with pytest.raises(BackendError, match=r"Unsupported gpu architecture.*unset STRATA_NVCC"):
        chosen("sm_120")


def test_a_warm_start_compiles_nothing(machine):
    machine.nvcc("system", "12.4", OLD_FOR_THE_CARD)
    machine.nvcc("wheel", "13.2")
    assert compiler.toolchain("sm_120", 13) == compiler.toolchain("sm_120", 13)
    assert machine.compiles() == ["system", "wheel"]


@pytest.mark.parametrize("upgraded", ["nvcc", "g++", "glibc"])
def test_an_upgrade_brings_a_new_trial(machine, monkeypatch, upgraded):
    system, wheel = machine.nvcc("system", "13.0"), machine.nvcc("wheel", "13.2")
    assert chosen() == system
    machine.nvcc("system", "13.1" if upgraded == "nvcc" else "13.0", OLD_FOR_GLIBC)
    if upgraded == "g++":
        machine.host("16.1")
    if upgraded == "glibc":
        monkeypatch.setattr("os.confstr", lambda _: "glibc 2.99")
    assert chosen() == wheel


def test_a_cache_that_cannot_be_written_does_not_stop_the_choice(machine):
    (machine.root / "home").touch()
    assert machine.nvcc("wheel", "13.2") == chosen()
