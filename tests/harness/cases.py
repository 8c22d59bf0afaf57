"""Runs the example jobs in tests/cases, faulty and healthy, and checks the outcome of each.

A case's first line has, before its colon:

    ranks=N       how many ranks it has
    odd=A,B       the ranks at fault. `# cause` marks the lines, of which the finding must name one
    exits=N       the exit code of a faulty job, if it is not 70
    code=CODE     the finding's code, which may be left out for the watch's proofs. With `any`, a race decides
    warns=A,B     the warnings that a healthy job is expected to get
    options=WORD  an option of the launch
    env=A=B       an environment variable
    torch=X.Y     the first release of torch on which the job itself works
    by-hand       the case has a test of its own
"""

import re

# These warnings are about this machine, not about the job.
_OF_THE_MACHINE = {"cpus-few", "devices-idle", "memlock-low", "shm-small"}


class Case:
    def __init__(self, path):
        self.path, self.name, self.text = path, path.stem, path.read_text()
        words = re.match(r'"""(.*?): ', self.text)[1].split()
        self.header = {key: value for key, _, value in (word.partition("=") for word in words)}

    def __repr__(self):
        return self.name

    @property
    def odd(self):
        return [int(rank) for rank in self.header["odd"].split(",")]

    @property
    def words(self):
        return f"{self.header.get('options', '')} --nproc-per-node {self.header['ranks']} {self.path}"

    def imports(self, *packages):
        return bool(re.search(rf"^(import|from) ({'|'.join(packages)})\b", self.text, re.MULTILINE))

    def run_unharmed(self, lab, env=None, tolerated=("ranks-waiting",)):
        """Runs a healthy job with every check on. A busy machine may cause a warning about a wait."""
        name, _, value = self.header.get("env", "").partition("=")
        job = lab.run(self.words, env={**(env or {}), **({name: value} if name else {})})
        expected = set(filter(None, self.header.get("warns", "").split(",")))
        found = {finding["code"] for finding in job.report["findings"]} - _OF_THE_MACHINE
        assert found - set(tolerated) == expected - set(tolerated), job
        assert expected <= found, job
        assert "broke" not in str(job.report["check_notes"]), job
        return job

    def run_explained(self, lab, options="", env=None):
        code = self.header.get("code")
        if "exits" not in self.header:
            # With this grace period, the test times out unless stuck ranks are killed promptly.
            options += " --shutdown-timeout 999"
        if code in ("hang-timeout", "any"):
            options += " --hang-timeout 4"
        job = lab.run(f"{options} {self.words}", env=env, exits=int(self.header.get("exits", 70)))
        self.assert_explained(job)
        assert code in (None, "any", job.cause["code"]), job
        assert lab.processes() == []
        return job

    def assert_explained(self, job):
        assert (job.cause["severity"], job.cause["ranks"]) == ("error", self.odd), job
        self.assert_names_the_line(job, job.cause)
        assert "Traceback" not in job.err or "[rank-raised]" in job.err, job

    def assert_names_the_line(self, job, finding):
        causes = {n for n, line in enumerate(self.text.splitlines(), 1) if "# cause" in line}
        assert causes & {at["line"] for at in finding["locations"] if at["file"] == str(self.path)}, job
        said = "{message} {fix}".format(**finding)
        assert any(re.search(rf"{self.path.name}:{line}\b", said) for line in causes), job


def cases_in(directory):
    """Returns the cases in a directory, except those that have a test of their own."""
    return [case for case in map(Case, sorted(directory.glob("*.py"))) if "by-hand" not in case.header]
