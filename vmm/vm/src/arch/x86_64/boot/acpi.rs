//! The hardware-reduced ACPI tables that tell the guest what the machine has.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};
use coppice_devices::{Ram, layout};

use coppice_api::Result;
use coppice_machine::Machine;

/// The root pointer, in the range where a kernel looks for it. The tables follow.
const RSDP: u64 = 0xe_0000;
const OEM: [u8; 6] = *b"COPPIC";
const TABLE: [u8; 8] = *b"COPPICE ";
pub const LOCAL_APIC: u32 = 0xfee0_0000;
pub const IO_APIC: u32 = 0xfec0_0000;
/// In the FADT's boot flags: no VGA and no CMOS clock.
const NO_VGA_OR_RTC: u16 = 1 << 2 | 1 << 5;

/// Writes the tables, and returns the address of their root.
pub fn write(machine: &Machine, ram: &Ram) -> Result<u64> {
    let mut next = RSDP + 64;
    let mut append = |table: &dyn Aml| {
        let address = next;
        let bytes = encode(table);
        next += bytes.len().next_multiple_of(8) as u64;
        super::write(ram, address, &bytes).map(|()| address)
    };
    let dsdt = append(&dsdt(machine))?;
    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(append(&fadt(dsdt))?);
    xsdt.add_entry(append(&madt(machine.shape.vcpus))?);
    super::write(ram, RSDP, &encode(&Rsdp::new(OEM, append(&xsdt)?)))?;
    Ok(RSDP)
}

fn encode(item: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    item.to_aml_bytes(&mut bytes);
    bytes
}

fn fadt(dsdt: u64) -> impl Aml {
    let port =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let mut fadt = FADTBuilder::new(OEM, TABLE, 1)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = NO_VGA_OR_RTC.into();
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = layout::RESET_VALUE;
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.finalize()
}

fn madt(vcpus: u8) -> impl Aml {
    let mut madt = MADT::new(OEM, TABLE, 1, LocalInterruptController::Address(LOCAL_APIC));
    madt.add_structure(IoApic::new(0, IO_APIC, 0));
    for id in 0..vcpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt
}

fn dsdt(machine: &Machine) -> impl Aml {
    let name = |name: &str, value: &dyn Aml| aml::Name::new(name.into(), value);
    let edge = |irq| aml::Interrupt::new(true, true, false, false, irq);
    let resources = |list: &[&dyn Aml]| name("_CRS", &aml::ResourceTemplate::new(list.to_vec()));
    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE, 1);
    let mut device = |id: &str, parts: &[&dyn Aml]| {
        let path = format!("\\_SB_.{id}");
        dsdt.append_slice(&encode(&aml::Device::new(path.as_str().into(), parts.to_vec())));
    };

    let ports = aml::IO::new(layout::SERIAL_PORT, layout::SERIAL_PORT, 1, 8);
    let serial = resources(&[&ports, &edge(layout::SERIAL_IRQ)]);
    device("COM1", &[&name("_HID", &aml::EISAName::new("PNP0501")), &serial]);

    let [data, command] =
        [layout::KEYBOARD_PORT, layout::RESET_PORT].map(|port| aml::IO::new(port, port, 1, 1));
    let keyboard = resources(&[&data, &command, &edge(layout::KEYBOARD_IRQ)]);
    device("KBD_", &[&name("_HID", &aml::EISAName::new("PNP0303")), &keyboard]);

    for n in 0..machine.config.virtio_devices() as u32 {
        let base = layout::VIRTIO_BASE + u64::from(n) * layout::VIRTIO_SIZE;
        let window = aml::Memory32Fixed::new(true, base as u32, layout::VIRTIO_SIZE as u32);
        let virtio = resources(&[&window, &edge(layout::VIRTIO_FIRST_IRQ + n)]);
        device(&format!("V{n:03}"), &[&name("_HID", &"LNRO0005"), &name("_UID", &n), &virtio]);
    }

    // VMGenID, and the generic event device whose interrupt says that it has changed.
    let address = layout::GENERATION_ID_ADDRESS as u32;
    let address = name("ADDR", &aml::Package::new(vec![&address, &0_u32]));
    device("VGEN", &[&name("_HID", &"VMGENCTR"), &name("_CID", &"VM_Gen_Counter"), &address]);
    let generation = aml::Path::new("\\_SB_.VGEN");
    let notify = aml::Notify::new(&generation, &0x80_u8);
    let on_event = aml::Method::new("_EVT".into(), 1, true, vec![&notify]);
    let interrupt = resources(&[&edge(layout::GENERATION_ID_IRQ)]);
    device("GED_", &[&name("_HID", &"ACPI0013"), &interrupt, &on_event]);

    dsdt.append_slice(&encode(&name("_S5_", &aml::Package::new(vec![&layout::SLEEP_TYPE_OFF]))));
    dsdt
}
