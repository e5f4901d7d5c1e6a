module {
  aie.device(npu1_1col) {
    %tile_0_0 = aie.tile(0, 0)
    %tile_0_2 = aie.tile(0, 2)
    func.func private @command_2048_512(memref<2048xi8>, memref<128xi32>) attributes {link_with = "command_af745b25f460.o"}
    func.func private @rows_begin(memref<128xi32>, memref<46848xi8>) attributes {link_with = "move_e3b0c44298fc.o"}
    func.func private @rows_next(memref<46848xi8>, i32) attributes {link_with = "move_e3b0c44298fc.o"}
    func.func private @rows_take(memref<2048xi8>, memref<46848xi8>, i32) attributes {link_with = "move_e3b0c44298fc.o"}
    func.func private @rows_give(memref<46848xi8>, memref<2048xi8>) attributes {link_with = "move_e3b0c44298fc.o"}
    func.func private @rows_peaks_bf16(memref<46848xi8>) attributes {link_with = "peaks_1fce13058edf.o"}
    func.func private @rows_codes_bf16_0(memref<46848xi8>) attributes {link_with = "codes_e8b575ef38d9.o"}
    func.func private @rows_give_records(memref<46848xi8>, memref<1152xi8>, i32) attributes {link_with = "move_e3b0c44298fc.o"}
    aie.objectfifo @a_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 0 : i32} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @b_0(%tile_0_0, {%tile_0_2}, 2 : i32) {prod_dma_channel = 1 : i32} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @out_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 0>} : !aie.objectfifo<memref<2048xi8>>
    aie.objectfifo @records_0(%tile_0_2, {%tile_0_0}, 2 : i32) {cons_dma_channels = array<i32: 1>} : !aie.objectfifo<memref<1152xi8>>
    %buffer_command_0_2 = aie.buffer(%tile_0_2) {sym_name = "command_0_2"} : memref<128xi32>
    %buffer_work_0_2 = aie.buffer(%tile_0_2) {sym_name = "work_0_2"} : memref<46848xi8>
    aie.core(%tile_0_2) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c9223372036854775807 = arith.constant 9223372036854775807 : index
      %c35 = arith.constant 35 : index
      %c0_i32 = arith.constant 0 : i32
      %c2 = arith.constant 2 : index
      %c1_i32 = arith.constant 1 : i32
      %c3 = arith.constant 3 : index
      %c64 = arith.constant 64 : index
      %c10 = arith.constant 10 : index
      %c11 = arith.constant 11 : index
      %c12 = arith.constant 12 : index
      %c65 = arith.constant 65 : index
      %c13 = arith.constant 13 : index
      %c14 = arith.constant 14 : index
      %c3_i32 = arith.constant 3 : i32
      %c34 = arith.constant 34 : index
      %c5_i32 = arith.constant 5 : i32
      scf.for %0 = %c0 to %c9223372036854775807 step %c1 {
        %1 = aie.objectfifo.acquire @a_0(Consume, 1) : memref<2048xi8>
        func.call @command_2048_512(%1, %buffer_command_0_2) : (memref<2048xi8>, memref<128xi32>) -> ()
        aie.objectfifo.release @a_0(Consume, 1)
        func.call @rows_begin(%buffer_command_0_2, %buffer_work_0_2) : (memref<128xi32>, memref<46848xi8>) -> ()
        %2 = memref.load %buffer_command_0_2[%c35] : memref<128xi32>
        %3 = arith.index_cast %2 : i32 to index
        scf.for %4 = %c0 to %3 step %c1 {
          %5 = memref.load %buffer_command_0_2[%c0] : memref<128xi32>
          %6 = arith.index_cast %5 : i32 to index
          scf.for %7 = %c0 to %6 step %c1 {
            func.call @rows_next(%buffer_work_0_2, %c0_i32) : (memref<46848xi8>, i32) -> ()
            %8 = memref.load %buffer_command_0_2[%c1] : memref<128xi32>
            %9 = arith.index_cast %8 : i32 to index
            scf.for %10 = %c0 to %9 step %c1 {
              %11 = aie.objectfifo.acquire @a_0(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%11, %buffer_work_0_2, %c0_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @a_0(Consume, 1)
            }
            %12 = memref.load %buffer_command_0_2[%c2] : memref<128xi32>
            %13 = arith.index_cast %12 : i32 to index
            scf.for %14 = %c0 to %13 step %c1 {
              %15 = aie.objectfifo.acquire @b_0(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%15, %buffer_work_0_2, %c1_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @b_0(Consume, 1)
            }
            %16 = memref.load %buffer_command_0_2[%c3] : memref<128xi32>
            %17 = arith.index_cast %16 : i32 to index
            scf.for %18 = %c0 to %17 step %c1 {
              %19 = aie.objectfifo.acquire @out_0(Produce, 1) : memref<2048xi8>
              func.call @rows_give(%buffer_work_0_2, %19) : (memref<46848xi8>, memref<2048xi8>) -> ()
              aie.objectfifo.release @out_0(Produce, 1)
            }
            %20 = memref.load %buffer_command_0_2[%c64] : memref<128xi32>
            %21 = arith.index_cast %20 : i32 to index
            scf.for %22 = %c0 to %21 step %c1 {
              func.call @rows_peaks_bf16(%buffer_work_0_2) : (memref<46848xi8>) -> ()
            }
          }
          %23 = memref.load %buffer_command_0_2[%c10] : memref<128xi32>
          %24 = arith.index_cast %23 : i32 to index
          scf.for %25 = %c0 to %24 step %c1 {
            func.call @rows_next(%buffer_work_0_2, %c1_i32) : (memref<46848xi8>, i32) -> ()
            %26 = memref.load %buffer_command_0_2[%c11] : memref<128xi32>
            %27 = arith.index_cast %26 : i32 to index
            scf.for %28 = %c0 to %27 step %c1 {
              %29 = aie.objectfifo.acquire @a_0(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%29, %buffer_work_0_2, %c0_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @a_0(Consume, 1)
            }
            %30 = memref.load %buffer_command_0_2[%c12] : memref<128xi32>
            %31 = arith.index_cast %30 : i32 to index
            scf.for %32 = %c0 to %31 step %c1 {
              %33 = aie.objectfifo.acquire @b_0(Consume, 1) : memref<2048xi8>
              func.call @rows_take(%33, %buffer_work_0_2, %c1_i32) : (memref<2048xi8>, memref<46848xi8>, i32) -> ()
              aie.objectfifo.release @b_0(Consume, 1)
            }
            %34 = memref.load %buffer_command_0_2[%c65] : memref<128xi32>
            %35 = arith.index_cast %34 : i32 to index
            scf.for %36 = %c0 to %35 step %c1 {
              func.call @rows_codes_bf16_0(%buffer_work_0_2) : (memref<46848xi8>) -> ()
            }
            %37 = memref.load %buffer_command_0_2[%c13] : memref<128xi32>
            %38 = arith.index_cast %37 : i32 to index
            scf.for %39 = %c0 to %38 step %c1 {
              %40 = aie.objectfifo.acquire @out_0(Produce, 1) : memref<2048xi8>
              func.call @rows_give(%buffer_work_0_2, %40) : (memref<46848xi8>, memref<2048xi8>) -> ()
              aie.objectfifo.release @out_0(Produce, 1)
            }
            %41 = memref.load %buffer_command_0_2[%c14] : memref<128xi32>
            %42 = arith.index_cast %41 : i32 to index
            scf.for %43 = %c0 to %42 step %c1 {
              %44 = aie.objectfifo.acquire @records_0(Produce, 1) : memref<1152xi8>
              func.call @rows_give_records(%buffer_work_0_2, %44, %c3_i32) : (memref<46848xi8>, memref<1152xi8>, i32) -> ()
              aie.objectfifo.release @records_0(Produce, 1)
            }
          }
        }
        %45 = memref.load %buffer_command_0_2[%c34] : memref<128xi32>
        %46 = arith.index_cast %45 : i32 to index
        scf.for %47 = %c0 to %46 step %c1 {
          %48 = aie.objectfifo.acquire @records_0(Produce, 1) : memref<1152xi8>
          func.call @rows_give_records(%buffer_work_0_2, %48, %c5_i32) : (memref<46848xi8>, memref<1152xi8>, i32) -> ()
          aie.objectfifo.release @records_0(Produce, 1)
        }
      }
      aie.end
    } {dynamic_objfifo_lowering = true, stack_size = 2560 : i32}
    aie.runtime_sequence(%arg0: memref<34816xi8>, %arg1: memref<17536xi8>) {
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 32768][1, 1, 1, 2048][0, 0, 0, 1]) {id = 0 : i64, metadata = @a_0} : memref<34816xi8>
      aiex.npu.dma_memcpy_nd(%arg0[0, 0, 0, 0][1, 1, 1, 32768][0, 0, 0, 1]) {id = 1 : i64, metadata = @a_0} : memref<34816xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 0][1, 1, 1, 16384][0, 0, 0, 1]) {id = 4 : i64, metadata = @out_0, issue_token = true} : memref<17536xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 16384][1, 1, 1, 256][0, 0, 0, 1]) {id = 8 : i64, metadata = @records_0, issue_token = true} : memref<17536xi8>
      aiex.npu.dma_memcpy_nd(%arg1[0, 0, 0, 16640][1, 1, 1, 896][0, 0, 0, 1]) {id = 9 : i64, metadata = @records_0, issue_token = true} : memref<17536xi8>
      aiex.npu.dma_wait {symbol = @records_0}
      aiex.npu.dma_wait {symbol = @out_0}
      aiex.npu.dma_wait {symbol = @records_0}
    }
  }
}
