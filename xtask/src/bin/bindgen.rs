//! Writes the JavaScript glue of a wasm file, and two forms of that file: `bindgen FILE FOLDER`.
//!
//! The glue is what `wasm-bindgen-cli` writes, at the version that Cargo.lock has for the wasm itself.
//! The file has relaxed SIMD's fused multiply-add, which some browsers lack. They get a copy that
//! multiplies and then adds, and which takes seconds to derive instead of minutes to compile.

use std::path::Path;

use anyhow::{Context, Result, bail};
use walrus::ir::{self, BinaryOp, Instr, InstrSeq, TernaryOp, UnaryOp, VisitorMut};
use walrus::{LocalId, Module, ValType};
use wasmparser::{Validator, WasmFeatures};

struct Unfuse {
    addend: LocalId,
}

impl Unfuse {
    fn replacement(&self, instruction: Instr) -> Vec<Instr> {
        let negates = match instruction {
            Instr::TernOp(ir::TernOp {
                op: TernaryOp::F32x4RelaxedMadd,
            }) => false,
            Instr::TernOp(ir::TernOp {
                op: TernaryOp::F32x4RelaxedNmadd,
            }) => true,
            other => return vec![other],
        };
        let local = self.addend;
        let binary = |op| Instr::from(ir::Binop { op });
        let mut steps = vec![ir::LocalSet { local }.into(), binary(BinaryOp::F32x4Mul)];
        steps.extend(negates.then(|| {
            ir::Unop {
                op: UnaryOp::F32x4Neg,
            }
            .into()
        }));
        steps.extend([ir::LocalGet { local }.into(), binary(BinaryOp::F32x4Add)]);
        steps
    }
}

impl VisitorMut for Unfuse {
    fn start_instr_seq_mut(&mut self, sequence: &mut InstrSeq) {
        for (instruction, place) in std::mem::take(&mut sequence.instrs) {
            let steps = self.replacement(instruction).into_iter();
            sequence.instrs.extend(steps.map(|step| (step, place)));
        }
    }
}

fn without_relaxed_simd(wasm: &[u8]) -> Result<Vec<u8>> {
    let mut module = Module::from_buffer(wasm)?;
    for (_, function) in module.funcs.iter_local_mut() {
        let addend = module.locals.add(ValType::V128);
        let entry = function.entry_block();
        ir::dfs_pre_order_mut(&mut Unfuse { addend }, function, entry);
    }
    let portable = module.emit_wasm();
    Validator::new_with_features(WasmFeatures::WASM2)
        .validate_all(&portable)
        .context("the portable wasm needs more than WebAssembly 2.0")?;
    Ok(portable)
}

fn main() -> Result<()> {
    let [_, file, folder] = &Vec::from_iter(std::env::args())[..] else {
        bail!("expected a wasm file and a folder")
    };
    wasm_bindgen_cli_support::Bindgen::new()
        .input_path(file)
        .out_name("unspool")
        .web(true)?
        .remove_name_section(true)
        .typescript(true)
        .generate(folder)?;
    let folder = Path::new(folder);
    let portable = without_relaxed_simd(&std::fs::read(folder.join("unspool_bg.wasm"))?)?;
    Ok(std::fs::write(folder.join("portable.wasm"), portable)?)
}
