# Under sudo, builds run as the person who asked, with that person's Rust and Maven caches.
ifdef SUDO_USER
AS_BUILDER = runuser -u $(SUDO_USER) -- env "PATH=$(shell echo ~$(SUDO_USER))/.cargo/bin:$(PATH)"
endif
CARGO = $(AS_BUILDER) cargo
MAVEN = $(AS_BUILDER) mvn --batch-mode --no-transfer-progress

SHELL = bash
.SHELLFLAGS = -o pipefail -c

JOB = enricher/target/pidcap-enricher.jar
BROKER = deploy/broker/target/kafka
CLUSTER = deploy/cluster/target/flink
TOOLS = target/tools/bin
BPF_SOURCES = $(wildcard probe/src/bpf/*)
SCRIPTS = .ci/run $(addprefix deploy/,flink install java-options job kafka logins paths prerequisites stack stack-kafka stack-parts packages/build packages/paths) \
	lab/compose/start lab/host lab/sandbox lab/show tests/base-images tests/boot tests/engine tests/guest tests/tools $(wildcard lab/demo/*)

# Tests spend half of their time waiting, so each test target runs two lanes of about equal duration.
SECOND_LANE = capture_command:: faults:: investigate:: replay:: sharing:: small_disk::
IMAGE_LANE = deployed::chart:: deployed::compose:: deployed::image::
# Runs the tests that $(2) selects in a sandbox, as root, with their files in target/pipeline/$(1). Cargo runs as the builder.
run-suite = SUITE=$(1) lab/sandbox \
	$(shell $(CARGO) test --release --locked --test pipeline --no-run 2>&1 | grep -o 'target/release/deps/[[:alnum:]-]*') --test-threads 1 $(2)
# Runs the commands $(1), $(2) and $(3) concurrently, and fails if any fails. grep keeps their output in whole lines.
run-concurrently = $(foreach index,1 2 3,({ $($(index)); } | grep -a --line-buffered ^) & jobs+=($$!);) \
	status=0; for job in "$${jobs[@]}"; do wait $$job || status=$$?; done; exit $$status

.PHONY: build install dist lab test integration-test cold-image-test fleet soak fuzz bench lint integration-lint unit-test \
	pipeline-test deployed-test suites deployed-programs deployed-suites format clean
.NOTPARALLEL:

# There are no examples, but --examples makes Cargo select the dependencies' features as it does for tests.
# Every target therefore shares one build of the dependencies, and the installed programs are the tested ones.
TARGETS = --bins
build: needs-build $(JOB) $(BROKER) $(CLUSTER)
	$(CARGO) build --release --locked --examples $(TARGETS)

PREFIX = /usr/local
PARTS = probe back-end
install: TARGETS = --bin pidcap --bin pidcap-probe
install: build
	deploy/install '$(DESTDIR)' '$(PREFIX)' $(PARTS)

dist: needs-dist build
	$(AS_BUILDER) deploy/packages/build dist

lab: needs-lab build
	lab/sandbox lab/show

test: suites
	$(call run-concurrently,nice make lint unit-test,\
		$(call run-suite,main,$(addprefix --skip ,deployed:: $(SECOND_LANE))),\
		$(call run-suite,second,$(SECOND_LANE) --skip faults::soak))

# Everything that needs a Docker engine, Compose, Helm or Biome.
integration-test: deployed-programs
	$(call run-concurrently,make integration-lint,\
		tests/base-images fetch && $(call run-suite,image,$(IMAGE_LANE)),\
		tests/engine fetch && $(call run-suite,deployed,deployed:: $(addprefix --skip ,fleet $(IMAGE_LANE))))

# Builds the image without precompiled dependencies, as a first docker compose up does.
cold-image-test: deployed-suites
	export PIDCAP_COLD_IMAGE=1; $(call run-suite,image,$(IMAGE_LANE))

# Their JVMs do not live long enough to gain from the optimising compiler.
test integration-test cold-image-test pipeline-test deployed-test: export PIDCAP_JAVA_OPTIONS = -XX:TieredStopAtLevel=1

# BENCH='--help' lists what it takes.
bench: needs-bench build
	lab/sandbox target/release/pidcap-bench $(BENCH)

lint: needs-lint
	tests/tools promtool
	$(CARGO) fmt --check
	$(CARGO) clippy --release --locked --all-targets -- --deny warnings
	clang-format-19 --dry-run --Werror $(BPF_SOURCES)
	shellcheck $(SCRIPTS)
	$(MAVEN) --quiet --file enricher spotless:check
	$(MAVEN) --quiet --file deploy/broker spotless:check
	$(TOOLS)/promtool check rules --lint-fatal deploy/monitoring/alerts.yml

integration-lint:
	tests/tools biome helm
	$(TOOLS)/biome ci --error-on-warnings
	$(TOOLS)/helm lint --quiet --strict deploy/chart --values deploy/chart/example.yaml

# Error Prone runs whenever Java is compiled.
unit-test: needs-build
	$(CARGO) test --release --locked
	$(MAVEN) --file enricher test

suites: needs-test
	{ tests/guest 6.1 fetch && tests/guest 6.12 fetch; } & \
	make build TARGETS=--all-targets; status=$$?; wait $$! && exit $$status

deployed-programs: needs-integration-test
	tests/tools docker-compose helm promtool
	make build TARGETS=--all-targets

deployed-suites: deployed-programs
	tests/engine fetch
	tests/base-images fetch

# TESTS=NAME runs only those whose names contain NAME.
pipeline-test: suites
	$(call run-suite,main,--skip faults::soak --skip deployed:: $(TESTS))

# These have a Docker engine in their sandbox.
deployed-test: deployed-suites
	$(call run-suite,deployed,--skip fleet $(or $(TESTS),deployed::))

fleet: deployed-suites
	$(call run-suite,fleet,--nocapture $(or $(TESTS),fleet))

SEED = 1
FAULTS = 200
soak: suites
	export SEED=$(SEED) FAULTS=$(FAULTS); $(call run-suite,soak,--nocapture faults::soak)

# The fuzzers that make test runs, for longer.
FUZZ_SCALE = 200
fuzz: needs-build
	env FUZZ_SCALE=$(FUZZ_SCALE) $(CARGO) test --release --locked fuzzed
	env FUZZ_SCALE=$(FUZZ_SCALE) $(MAVEN) --file enricher test '-Dtest=*#fuzzed*'

format: needs-lint
	$(CARGO) fmt
	clang-format-19 -i $(BPF_SOURCES)
	$(MAVEN) --quiet --file enricher spotless:apply
	$(MAVEN) --quiet --file deploy/broker spotless:apply
	tests/tools biome
	$(TOOLS)/biome check --write

clean:
	rm -rf target enricher/target deploy/broker/target deploy/cluster/target dist

needs-%:
	@deploy/prerequisites $*

$(JOB): enricher/pom.xml $(shell find enricher/src/main schemas/proto)
	$(MAVEN) --quiet --file enricher package -Dmaven.test.skip

$(BROKER): deploy/broker/pom.xml $(shell find deploy/broker/src)
	rm -rf $@
	$(MAVEN) --quiet --file deploy/broker package

$(CLUSTER): deploy/cluster/pom.xml
	rm -rf $@
	$(MAVEN) --quiet --file deploy/cluster package
