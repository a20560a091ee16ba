//! Rewrites a module's exports, so that all of its state can be reached from outside.

use wasm_encoder::{ExportKind, ExportSection, RawSection, SectionId};
use wasmparser::{ElementItems, ExternalKind, Operator, Parser, Payload, TypeRef};
use wasmtime::{Result, ensure};

/// Begins the name of every export that is added.
pub const PREFIX: &str = "coppice:";
/// The module's start function, which is ours to call, since a restored instance must not run it.
pub const START: &str = "coppice:start";
/// The one memory of a module that has no other state but numbers in globals.
pub const REPEATABLE: &str = "coppice:repeatable";

/// Exports each memory and mutable global, and each table if any can change. If references can
/// move, it also exports each function that they can name, so that another instance's can be found.
///
/// The module must be valid. Whether its segments are dropped is not kept: that only causes traps.
pub fn expose(wasm: &[u8]) -> Result<Vec<u8>> {
    let mut exports = ExportSection::new();
    let mut state = Vec::new();
    let mut tables = Vec::new();
    let mut functions = Vec::new();
    let mut tables_change = false;
    let mut globals_refer = false;
    let mut segments_drop = false;
    let mut sections = Vec::new();
    for payload in Parser::new(0).parse_all(wasm) {
        let payload = payload?;
        sections.extend(payload.as_section());
        match payload {
            Payload::ImportSection(imports) => {
                for import in imports.into_imports() {
                    let import = import?;
                    let is_function = matches!(import.ty, TypeRef::Func(_));
                    ensure!(is_function, "it imports {:?}, which is no function", import.name);
                }
            }
            Payload::MemorySection(all) => {
                state.extend((0..all.count()).map(|index| (ExportKind::Memory, index)));
            }
            Payload::TableSection(all) => {
                for (index, table) in (0..).zip(all) {
                    tables.push((ExportKind::Table, index));
                    if let wasmparser::TableInit::Expr(init) = table?.init {
                        functions.extend(referent(&init));
                    }
                }
            }
            Payload::GlobalSection(all) => {
                for (index, global) in (0..).zip(all) {
                    let global = global?;
                    functions.extend(referent(&global.init_expr));
                    if global.ty.mutable {
                        globals_refer |= global.ty.content_type.is_reference_type();
                        state.push((ExportKind::Global, index));
                    }
                }
            }
            Payload::ExportSection(all) => {
                for export in all {
                    let wasmparser::Export { name, kind, index } = export?;
                    ensure!(!name.starts_with(PREFIX), "its export {name:?} has a reserved name");
                    let kind = match kind {
                        ExternalKind::Func | ExternalKind::FuncExact => ExportKind::Func,
                        ExternalKind::Table => ExportKind::Table,
                        ExternalKind::Memory => ExportKind::Memory,
                        ExternalKind::Global => ExportKind::Global,
                        ExternalKind::Tag => ExportKind::Tag,
                    };
                    functions.extend((kind == ExportKind::Func).then_some(index));
                    exports.export(name, kind, index);
                }
            }
            Payload::StartSection { func, .. } => {
                exports.export(START, ExportKind::Func, func);
            }
            Payload::ElementSection(all) => {
                for element in all {
                    match element?.items {
                        ElementItems::Functions(all) => functions.extend(all.into_iter().flatten()),
                        ElementItems::Expressions(_, all) => functions
                            .extend(all.into_iter().flatten().filter_map(|item| referent(&item))),
                    }
                }
            }
            Payload::CodeSectionEntry(body) if !tables_change => {
                for operator in body.get_operators_reader()?.into_iter().flatten() {
                    tables_change |= changes_table(&operator);
                    segments_drop |= matches!(operator, Operator::DataDrop { .. });
                }
            }
            _ => {}
        }
    }
    let memories = state.iter().filter(|(kind, _)| *kind == ExportKind::Memory).count();
    if memories == 1 && !(tables_change || globals_refer || segments_drop) {
        exports.export(REPEATABLE, ExportKind::Memory, 0);
    }
    if tables_change {
        state.extend(tables);
    }
    if tables_change || globals_refer {
        functions.sort_unstable();
        functions.dedup();
        state.extend(functions.into_iter().map(|index| (ExportKind::Func, index)));
    }
    for (number, (kind, index)) in state.into_iter().enumerate() {
        exports.export(&format!("{PREFIX}{number}"), kind, index);
    }

    let mut module = wasm_encoder::Module::new();
    for (id, range) in sections {
        if id == SectionId::Export as u8 {
            module.section(&exports);
        } else if id != SectionId::Start as u8 && id != SectionId::Custom as u8 {
            module.section(&RawSection { id, data: &wasm[range] });
        }
    }
    Ok(module.finish())
}

fn referent(constant: &wasmparser::ConstExpr) -> Option<u32> {
    match constant.get_operators_reader().read() {
        Ok(Operator::RefFunc { function_index }) => Some(function_index),
        _ => None,
    }
}

fn changes_table(operator: &Operator) -> bool {
    use Operator::{TableCopy, TableFill, TableGrow, TableInit, TableSet};
    matches!(
        operator,
        TableSet { .. } | TableGrow { .. } | TableFill { .. } | TableCopy { .. } | TableInit { .. }
    )
}
