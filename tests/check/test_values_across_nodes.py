"""The master's address and port must be the same on all nodes, and the node rank must not, whatever they come from."""

from pathlib import Path

import pytest

from mnlaunch.check.report import check_files

HEAD = """#!/bin/bash
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
export HEAD=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -1)
"""
FREE_PORT = """$(python3 -c "import socket; s = socket.socket(); s.bind((\\"\\", 0)); print(s.getsockname()[1])")"""
OWN_PORTS = [
    "$RANDOM",
    "$((20000 + RANDOM % 100))",
    "$((20000 + $$ % 1000))",
    "$(shuf -i 30000-30020 -n 1)",
    "`seq 30000 30020 | shuf | head -1`",
    "$(expr 20000 + $RANDOM % 100)",
    "$((20000 + $(date +%s) % 1000))",
    "2$(date +%N | cut -c1-4)",
    FREE_PORT,
    '$(python -c "import random; print(random.randint(20000, 30000))")',
    "$(comm -23 <(seq 40000 50000 | sort) <(ss -tan | cut -d: -f2 | sort -u) | head -1)",
    "$(od -An -N2 -tu2 /dev/urandom)",
    "${FREE_PORT:-$RANDOM}",
]
SHARED_PORTS = [
    "29500",
    "$((20000 + SLURM_JOB_ID % 1000))",
    "$(expr 10000 + $(echo -n $SLURM_JOBID | tail -c 4))",
    "$(cat port.txt)",
    "2$(date +%m%d)",
    "${MASTER_PORT:-29500}",
    "$((29500 + SLURM_LOCALID))",
    '$(python -c "import random; random.seed($SLURM_JOB_ID); print(random.randint(20000, 30000))")',
    "$(shuf -i 30000-30020 -n 1 --random-source=job.sbatch)",
]
OWN_HOSTS = [
    "$(hostname)",
    "$HOSTNAME",
    "${HOSTNAME%%.*}",
    "$(hostname -s)-ib",
    "$(uname -n)",
    '$(hostname -I | cut -d" " -f1)',
    "$(ip -4 addr show ib0 | grep -o 10.1.[0-9.]* | head -1)",
    "$(getent hosts $(hostname) | head -1)",
    '$(python -c "import socket; print(socket.gethostbyname(socket.gethostname()))")',
    "${MASTER_ADDR:-$SLURMD_NODENAME}",
]
SHARED_HOSTS = [
    "$HEAD",
    "$(scontrol show hostname $SLURM_NODELIST | head -n1)",
    "$(ssh $HEAD hostname -i)",
    "$(getent hosts $HEAD | head -1)",
    "$HEAD.$(hostname -d)",
    "$(hostname | sed s/[0-9]*$/0/)",
    "${HOSTNAME%-*}-0",
    "$SLURM_LAUNCH_NODE_IPADDR",
]


def torchrun(rank="$SLURM_NODEID", host="$HEAD", port="29500"):
    return f"torchrun --nnodes 3 --nproc_per_node 4 --node_rank {rank} --master_addr {host} --master_port {port} t.py"


def errors(body, head=HEAD):
    Path("job.sbatch").write_text(f"{head}{body}\n")
    return [finding.code for finding in check_files(["job.sbatch"]).findings if finding.severity == "error"]


def in_task(commands):
    return f"srun bash -c '{commands}'"


@pytest.mark.parametrize("port", OWN_PORTS)
def test_a_port_is_drawn_once_and_not_by_each_task(port):
    assert errors(in_task(f"PORT={port}; {torchrun(port='$PORT')}")) == ["invalid-value"]
    assert errors(f"export PORT={port}\n{in_task(torchrun(port='$PORT'))}") == []


@pytest.mark.parametrize("host", OWN_HOSTS)
def test_the_address_is_worked_out_once_and_not_by_each_task(host):
    assert errors(in_task(f"A={host}; {torchrun(host='$A')}")) == ["master-address-invalid"]
    assert errors(f"export A={host}\n{in_task(torchrun(host='$A'))}") == []


def test_values_that_all_tasks_agree_on_pass():
    for port in SHARED_PORTS:
        assert errors(in_task(torchrun(port=port))) == [], port
    for host in SHARED_HOSTS:
        assert errors(in_task(torchrun(host=host))) == [], host


C10D = "torchrun --nnodes 3 --nproc_per_node 4 --rdzv_backend c10d"
ACCELERATE = "accelerate launch --multi_gpu --num_machines 3 --num_processes 12 --main_process_ip $HEAD"
LLAMA_FACTORY = "NNODES=3 MASTER_ADDR=$HEAD MASTER_PORT=29500 llamafactory-cli train"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (in_task(torchrun(port="$((29500 + SLURM_PROCID))")), "invalid-value"),
        (in_task(torchrun(host="gpu$SLURM_NODEID")), "master-address-invalid"),
        (in_task(torchrun(host="${MASTER_ADDR:-localhost}")), "master-address-invalid"),
        (in_task(f"{C10D} --rdzv_endpoint $HEAD:$RANDOM t.py"), "invalid-value"),
        (in_task(f"free() {{ shuf -i 2000-9000 -n 1; }}; {torchrun(port='$(free)')}"), "invalid-value"),
        (in_task("export MASTER_ADDR=$HEAD MASTER_PORT=$RANDOM; python t.py"), "invalid-value"),
        (f"cat > node.sh <<'END'\n{torchrun(port='$RANDOM')}\nEND\nsrun bash node.sh", "invalid-value"),
        (f"cat <<END > node.sh\n{torchrun()}\nEND\nsrun ./node.sh", "rank-expanded-early"),
        (f"srun {torchrun(rank='$NODE_RANK')}", "duplicate-node-rank"),
        (f"srun -N 3 {torchrun(rank='0')}", "duplicate-node-rank"),
        (f"srun {torchrun(rank='${NODE_RANK:-0}')}", "duplicate-node-rank"),
        (f"srun {torchrun(rank='$(expr $SLURM_PROCID + 0)')}", "duplicate-node-rank"),
        (f"export R=$(grep -n $(hostname) hosts | cut -d: -f1)\n{in_task(torchrun(rank='$R'))}", "duplicate-node-rank"),
        (in_task(torchrun(rank="${NODE_RANK:-0}")), "duplicate-node-rank"),
        (in_task(torchrun(rank="$NODE_RANK")), "duplicate-node-rank"),
        (in_task(torchrun(rank="$SLURM_LOCALID")), "duplicate-node-rank"),
        (in_task(torchrun(rank="$SLURM_ARRAY_TASK_ID")), "duplicate-node-rank"),
        (f"srun {ACCELERATE} --config_file node$SLURM_NODEID.yaml t.py", "duplicate-node-rank"),
        (f"NODE_RANK=$SLURM_NODEID {LLAMA_FACTORY.replace('llama', 'srun llama')} --stage sft", "rank-expanded-early"),
        (in_task(f"{LLAMA_FACTORY} --stage sft"), "duplicate-node-rank"),
        (
            "export PET_NODE_RANK=0\nsrun torchrun --nnodes 3 --rdzv_backend static --master_addr $HEAD t.py",
            "duplicate-node-rank",
        ),
    ],
)
def test_other_ways_to_go_wrong(body, code):
    assert errors(body) == [code]


@pytest.mark.parametrize(
    "body",
    [
        in_task(torchrun(rank="${NODE_RANK:-$SLURM_NODEID}")),
        in_task(torchrun(rank="$PMIX_RANK")),
        in_task(f"R=$(grep -n $(hostname) hosts | cut -d: -f1); {torchrun(rank='$((R - 1))')}"),
        in_task(f"source ranks.env; {torchrun(rank='$NODE_RANK')}"),
        in_task(f"printf -v R %d $SLURM_NODEID; {torchrun(rank='$R')}"),
        in_task(f"{C10D} --node_rank 0 --rdzv_endpoint $HEAD:29400 --master_port $RANDOM t.py"),
        in_task(f"if [ $SLURM_NODEID = 0 ]; then {torchrun('0', '$(hostname)')}; else {torchrun()}; fi"),
        in_task(f"if [ $SLURM_NODEID = 0 ]; then P=$RANDOM; echo $P > p; else P=$(cat p); fi; {torchrun(port='$P')}"),
        in_task(f"{ACCELERATE} --config_file node$SLURM_NODEID.yaml t.py"),
        in_task(f"NODE_RANK=$SLURM_NODEID {LLAMA_FACTORY} --stage sft"),
        f"source site.env\n{in_task(torchrun(host='${MASTER_ADDR:-localhost}'))}",
        f"srun --container-image=torch bash -c '{torchrun(rank='$RANK', host='${MASTER_ADDR:-localhost}')}'",
        f"srun {C10D} --rdzv_id $RANDOM --rdzv_endpoint $(hostname):$(shuf -i 2000-9000 -n 1) t.py",
        "export MASTER_ADDR=$(hostname) MASTER_PORT=$RANDOM\nsrun python t.py",
        f"for i in 0 1 2; do srun -N1 -r $i {torchrun('$i', '$(hostname)', '$$')} & done; wait",
    ],
)
def test_correct_scripts_pass(body):
    assert errors(body) == []


def test_a_script_that_each_node_runs_must_not_draw_either():
    head = "#!/bin/bash\n"
    assert errors(torchrun("$1", "$2", "$(shuf -i 2000-9000 -n 1)"), head) == ["invalid-value"]
    assert errors(torchrun("$1", "$(hostname)"), head) == ["master-address-invalid"]
    assert errors(torchrun("0", "$(hostname)", "$RANDOM"), head) == []
    assert errors(f"P=$RANDOM\nfor i in 0 1 2; do\n{torchrun('$i', '$(hostname)', '$P')} &\ndone", head) == []
    assert errors("torchrun --nproc_per_node 4 --master_port $RANDOM t.py", head) == []
