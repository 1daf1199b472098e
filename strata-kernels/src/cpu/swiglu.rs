pub(crate) unsafe fn run(_: &crate::ops::Swiglu) {
    unimplemented!()
}
