<#
.SYNOPSIS
TinyZero's PPO recipe, with TinyZero's variables or with parameters. All else goes to train.py.

.DESCRIPTION
DataDir holds train.parquet and test.parquet; without it, puzzles are generated. The run is in
runs\Name, so the same command resumes it. The ranks start without torchrun, whose rendezvous fails
on some Windows builds of torch. Put quotes around an override with a comma: 'data.numbers=[3,4]'.

.EXAMPLE
.\scripts\train_tiny_zero.ps1 -Model Qwen/Qwen2.5-0.5B -Name first lora.rank=32
#>
[CmdletBinding(PositionalBinding = $false)]
param(
    [string]$Model = $env:BASE_MODEL,
    [string]$DataDir = $env:DATA_DIR,
    [string]$Gpus = $env:N_GPUS,
    [string]$TensorParallel = $env:ROLLOUT_TP_SIZE,
    [string]$Name = $env:EXPERIMENT_NAME,
    [string]$Python = $env:PYTHON,
    [Parameter(ValueFromRemainingArguments = $true)][string[]]$Overrides = @()
)

if (-not $Gpus) { $Gpus = '1' }
if (-not $TensorParallel) { $TensorParallel = '1' }
if (-not $Name) { $Name = 'tinyzero' }
if (-not $Python) { $Python = 'python' }
if (-not (Get-Command $Python -ErrorAction SilentlyContinue)) {
    Write-Error "There is no program named $Python. Activate the environment, or pass -Python."
    exit 127
}

$root = Split-Path -Parent $PSScriptRoot
$arguments = @((Join-Path $root 'ranks.py'), $Gpus, (Join-Path $root 'train.py'), 'tinyzero')
$arguments += "out=runs/$Name", "rollout.tensor_parallel_size=$TensorParallel"
# Windows PowerShell 5.1 garbles an argument that has a space and ends in a backslash.
if ($Model) { $arguments += 'model.path=' + $Model.TrimEnd('\') }
if ($DataDir) { $arguments += "data.train=$DataDir/train.parquet", "data.eval=$DataDir/test.parquet" }

& $Python @arguments @Overrides
exit $LASTEXITCODE
