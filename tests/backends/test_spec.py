import subprocess
import sys
from typing import get_args

from covey.backends.spec import capabilities
from covey.config.sections import LearnerSettings, SamplerSettings


def test_every_back_end_declares_its_capabilities():
    for section in (SamplerSettings, LearnerSettings):
        for name in get_args(section.model_fields["backend"].annotation):
            assert capabilities(section(backend=name)).hosted == (name == "tinker")


def test_capabilities_import_no_heavy_library():
    script = "import sys, covey.backends.spec; print({'torch', 'ray', 'tinker'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
