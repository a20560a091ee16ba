//! A driver for any virtio device, which does as it is told, right or wrong.

use crate::virtio::{Device, Queue, Shared};

const MAX_QUEUES: usize = 4;

static RINGS: Shared = Shared::new();

type Result<T> = core::result::Result<T, &'static str>;

#[derive(Default)]
pub struct Raw([Option<Queue>; MAX_QUEUES]);

impl Raw {
    /// Starts the first device with this virtio id.
    pub fn attach(&mut self, id: u64, queues: u64, features: u64) -> Result<()> {
        let device = find(id)?;
        device.negotiate(features as u32);
        self.0 = core::array::from_fn(|index| {
            ((index as u64) < queues).then(|| Queue::new(device, index as u32, &RINGS))
        });
        device.go();
        Ok(())
    }

    pub fn queue(&mut self, index: u64) -> Result<&mut Queue> {
        self.0.get_mut(index as usize).and_then(Option::as_mut).ok_or("no such queue is attached")
    }
}

pub fn find(id: u64) -> Result<Device> {
    Device::with_id(id as u32).ok_or("no such device")
}
